"""The documented permission rules, with a real sign-in plugin: datasette-auth-passwords."""

import re
from pathlib import Path

import pytest
import yaml

passwords = pytest.importorskip("datasette_auth_passwords.utils", reason="needs the dev extra")
PUBLISHING_DOCS = (Path(__file__).parents[2] / "docs/publishing.md").read_text("utf-8")


@pytest.fixture
def site(open_site):
    (rules,) = re.findall(r"```yaml\n(allow:.*?)```", PUBLISHING_DOCS, re.DOTALL)
    password_hash = passwords.hash_password("secret", iterations=1)
    accounts = {f"{name}_password_hash": password_hash for name in ("ann", "bob", "eve")}
    return open_site(metadata=yaml.safe_load(rules) | {"plugins": {"datasette-auth-passwords": accounts}})


def sign_in(site, username):
    """Submit the plugin's form, and return the headers of a signed-in browser."""
    form = {"username": username, "password": "secret"}
    response = site.run(site.datasette.client.post("/-/login", data=form))
    return {"cookie": f"ds_actor={response.cookies['ds_actor']}"}


@pytest.mark.parametrize(
    ("username", "browse_status", "sql_status"), [("ann", 200, 200), ("bob", 200, 403), ("eve", 403, 403)]
)
def test_signed_in_user_gets_the_documented_rights(site, query_jpeg, username, browse_status, sql_status):
    assert site.get().status_code == site.post("search.json", query_jpeg).status_code == 403
    headers = sign_in(site, username)
    for page in "", "search?id=1", "thumbnail/1", "/photos/cbir_images":
        response = site.request("GET", page, headers=headers)
        assert response.status_code == browse_status, page
        assert (b"thumbnail/1" in response.content) == (browse_status == 200 and page != "thumbnail/1")
    assert site.request("POST", "search.json", headers=headers, content=query_jpeg).status_code == browse_status
    assert site.request("GET", "search.json?id=1&where=id>2", headers=headers).status_code == sql_status
