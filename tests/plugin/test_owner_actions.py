"""Choices, the trash, and who may use them. The requests pass through the middleware of `sqlcbir serve`."""

import asyncio
import html
import os
import re
import shutil
import sqlite3
import threading
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
from datasette import __version__

from datasette_sqlcbir.review import cache
from datasette_sqlcbir.views import duplicates, trash
from sqlcbir.cli.owner_auth import OwnerMiddleware
from sqlcbir.dedup.trash import operations as core_trash
from sqlcbir.errors import DatabaseError
from tests.support.frozen_databases import DATA_DIRECTORY
from tests.support.html_parsing import find_link_url, parse_image_paths
from tests.support.review_library import create_library, ingest_library, list_files, make_library_photo

httpx = import_module("httpx2" if __version__ >= "1" else "httpx")

ORIGIN = "http://127.0.0.1:8001"
CONFIGURATION = {"plugins": {"sqlcbir": {"originals": True}}}
ALL_NAMES = [f"{seed}.jpg" for seed in range(5)]


class FormClient:
    """A browser without JavaScript, connected in process to an ASGI application."""

    def __init__(self, site, app):
        self._run = site.run
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"{ORIGIN}/-/cbir/photos/")
        self.cookies = self._client.cookies

    def send(self, method, path, follow_redirects=True, **options):
        url = ORIGIN + path if path.startswith("/") else path
        return self._run(self._client.request(method, url, follow_redirects=follow_redirects, **options))

    def get(self, path, **params):
        return self.wait_until_complete(self.send("GET", path, params=params or None))

    def wait_until_complete(self, response):
        refresh = re.search(r'http-equiv="refresh" content="1; url=([^"]+)"', response.text)
        return self.get(html.unescape(refresh[1])) if refresh else response

    def press(self, page, label, **options):
        return self.wait_until_complete(self.submit(page, label, **options))

    def submit(self, page, label, headers=(("origin", ORIGIN),)):
        """Submit the first form on `page` that has a button matching `label`."""
        for action, body in re.findall(r'<form [^>]*method="post" action="([^"]+)">(.*?)</form>', page.text, re.DOTALL):
            for button in re.findall(r"<button .*?</button>", body):
                if label in html.unescape(button):
                    fields = {}
                    for tag in [*re.findall(r"<input [^>]*>", body), button]:
                        name, value = re.search(r'name="([^"]*)" value="([^"]*)"', tag).groups()
                        fields.setdefault(name, []).append(value)
                    return self.send("POST", html.unescape(action), data=fields, headers=dict(headers))
        raise AssertionError(f"The page has no button {label!r}.")

    def list_spares(self, **params):
        return [line.partition("/imgs/")[2] for line in self.get("spares.txt", **params).text.splitlines()]


@pytest.fixture(scope="module")
def library_template(tmp_path_factory):
    return create_library(tmp_path_factory.mktemp("template")).parent


@pytest.fixture
def site(open_site):
    return open_site(metadata=CONFIGURATION)


@pytest.fixture
def app(site):
    return OwnerMiddleware(site.datasette.app(), 8001)


@pytest.fixture
def owner(site, app):
    return sign_in(site, app)


def sign_in(site, app):
    client = FormClient(site, app)
    client.get("folders.json", token=app.token)
    return client


def read_choices(connection):
    sql = "SELECT substr(path, 6), choice FROM cbir_choices JOIN cbir_images ON id = image_id"
    return dict(connection.execute(sql))


def read_report(page):
    return " ".join(re.sub("<[^>]+>", "", re.search(r"cbir-report.*?>(.*?)</div>", page.text, re.DOTALL)[1]).split())


def test_token_is_exchanged_for_a_cookie_and_removed_from_url(site, app):
    response = FormClient(site, app).send("GET", f"duplicates?kind=edit&token={app.token}", follow_redirects=False)
    assert response.headers["location"].startswith("/-/cbir/photos/duplicates?kind=edit#write_key=")
    cookie, *attributes = response.headers["set-cookie"].split("; ")
    assert attributes == ["Path=/-/cbir/", "HttpOnly", "SameSite=Strict"]
    assert app.token not in cookie


def test_launch_token_is_valid_once_and_the_printed_token_repeatedly(site, app):
    tokens = [app.launch_token, app.launch_token, app.token, app.token, "", "é", app.token[:-1]]
    is_owner = ["Keep both" in FormClient(site, app).get("duplicates", token=token).text for token in tokens]
    assert is_owner == [True, False, True, True, False, False, False]


def test_non_owner_gets_a_read_only_review_that_explains_access(site, app, owner):
    page = FormClient(site, app).get("duplicates")
    assert len(parse_image_paths(page)) == 10
    assert 'method="post"' not in page.text
    assert "open the address that <code>sqlcbir serve</code> printed" in page.text
    assert app.token not in page.text + owner.get("duplicates").text


@pytest.mark.parametrize("path", ["duplicates", "trash"])
def test_pages_with_forms_cannot_be_framed_or_cached(owner, path):
    headers = owner.get(path).headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "no-store" in headers["cache-control"]


def test_writes_are_denied_without_the_cookie_or_from_another_origin(site, app, owner, connection, tmp_path):
    owner.press(owner.get("duplicates", name="4"), "to the trash")
    pages = {"Keep both": "duplicates", "to the trash": "duplicates", "Restore all": "trash"}
    other_server = sign_in(site, OwnerMiddleware(site.datasette.app(), 8001))
    other_server_cookie = "; ".join(f"{name}={value}" for name, value in other_server.cookies.items())
    attempts = [
        (FormClient(site, app), {"origin": ORIGIN}),
        (FormClient(site, app), {"origin": ORIGIN, "cookie": other_server_cookie}),
        (owner, {}),
        *((owner, {"origin": origin}) for origin in ("http://127.0.0.1:8002", "https://example.com", "null")),
    ]
    for label, path in pages.items():
        page = owner.get(path)
        assert [client.submit(page, label, headers).status_code for client, headers in attempts] == [403] * 6
    assert [owner.get(path).status_code for path in ("choices", "trash/move", "trash/restore")] == [405] * 3
    assert (read_choices(connection), list_files(tmp_path, "web")) == ({}, ALL_NAMES[:4])


def test_standalone_datasette_denies_writes_even_to_root(site, owner, connection, tmp_path):
    root = FormClient(site, site.datasette.app())
    root.cookies.update(owner.cookies)
    root.cookies["ds_actor"] = site.datasette.sign({"a": {"id": "root"}}, "actor")
    assert "run <code>sqlcbir serve</code>" in root.get("duplicates").text
    assert 'method="post" action="/-/cbir' not in root.get("duplicates").text
    page = owner.get("duplicates")
    assert [root.submit(page, label).status_code for label in ("Keep both", "to the trash")] == [403, 403]
    assert (read_choices(connection), list_files(tmp_path, "web")) == ({}, ALL_NAMES)


@pytest.mark.parametrize("is_immutable", [True, False])
def test_read_only_database_has_a_read_only_review(open_site, owner, database, monkeypatch, is_immutable):
    writable_page = owner.get("duplicates")
    if not is_immutable:  # The tests may run as root, for whom file modes do not apply.
        monkeypatch.setattr(os, "access", lambda path, mode: not (mode == os.W_OK and Path(path) == database))
    site = open_site(metadata=CONFIGURATION, immutable=is_immutable)
    client = sign_in(site, OwnerMiddleware(site.datasette.app(), 8001))
    page = client.get("duplicates")
    assert "read-only, because the database is" in page.text
    assert 'method="post"' not in page.text
    assert client.submit(writable_page, "Keep both").status_code == 403


def test_keeper_choice_is_stored_honoured_and_undone(owner, connection, database, tmp_path, run_cli):
    shutil.copy(tmp_path / "imgs/originals/1.jpg", tmp_path / "imgs/web/1 large.jpg")
    ingest_library(tmp_path)
    initial_spares, first_page = owner.list_spares(), owner.get("duplicates")
    page = owner.press(first_page, "Keep this one: web/1 large.jpg")
    assert read_choices(connection) == {"web/1 large.jpg": "keeper"}
    assert set(initial_spares) ^ set(owner.list_spares()) == {"web/1 large.jpg", "originals/1.jpg"}
    assert owner.get(find_link_url(first_page, "Export")).text == run_cli("duplicates", database, "--spares").stdout
    owner.press(page, "Undo my choice")
    assert (read_choices(connection), owner.list_spares()) == ({}, initial_spares)


def test_choosing_the_smaller_copy_keeps_both_and_replaces_another_tabs_choice(owner, connection):
    outdated_page = owner.get("duplicates")
    owner.press(outdated_page, "Keep both")
    assert read_choices(connection) == {"originals/0.jpg": "keep", "web/0.jpg": "keep"}
    owner.press(outdated_page, "Keep this one: web/0.jpg")
    assert read_choices(connection) == {"web/0.jpg": "keeper"}
    assert owner.list_spares() == [f"web/{name}" for name in ALL_NAMES[1:]]


def test_keeper_choice_preserves_choice_for_an_edit_in_the_same_group(owner, connection, tmp_path):
    make_library_photo(3).crop((50, 25, 250, 175)).save(tmp_path / "imgs/crop.jpg")
    shutil.copy(tmp_path / "imgs/crop.jpg", tmp_path / "imgs/web/crop.jpg")
    ingest_library(tmp_path)
    page = owner.press(owner.get("duplicates", kind="edit"), "Keep this one: web/crop.jpg")
    page = owner.press(page, "Keep this one: web/3.jpg")
    assert read_choices(connection) == {"web/crop.jpg": "keeper", "web/3.jpg": "keeper"}
    owner.press(page, "Keep all")
    assert sorted(read_choices(connection).values()) == ["keep", "keep", "keeper", "keeper"]


def test_choice_returns_to_its_page_and_evaluates_only_its_group(owner, monkeypatch):
    monkeypatch.setattr(duplicates, "GROUPS_PER_PAGE", 2)
    page = owner.get(find_link_url(owner.get("duplicates"), 'rel="next"'))
    searched_ids, find_groups = [], cache.ReviewCache._find_groups

    def record_search(self, database, image_ids, progress):
        searched_ids.append(image_ids)
        return find_groups(self, database, image_ids, progress)

    monkeypatch.setattr(cache.ReviewCache, "_find_groups", record_search)
    page = owner.press(owner.press(page, "Keep this one: web/3.jpg"), "Undo my choice")
    assert parse_image_paths(page) == ["originals/2.jpg", "web/2.jpg", "originals/3.jpg", "web/3.jpg"]
    assert re.findall(r'aria-label="Group of ([^"]*)" tabindex="-1" autofocus', page.text) == ["originals/3.jpg"]
    assert searched_ids == [{4, 9}, {4, 9}]


def test_review_is_refreshed_by_ingest_after_a_choice(owner, tmp_path):
    owner.press(owner.get("duplicates"), "Keep both")
    shutil.copy(tmp_path / "imgs/web/3.jpg", tmp_path / "imgs/web/new.jpg")
    ingest_library(tmp_path)
    assert "web/new.jpg" in parse_image_paths(owner.get("duplicates"))


def test_choice_for_a_changed_image_is_rejected(owner, connection, tmp_path):
    page = owner.get("duplicates")
    make_library_photo(9).save(tmp_path / "imgs/web/0.jpg")
    ingest_library(tmp_path)
    assert (owner.press(page, "Keep this one: web/0.jpg").status_code, read_choices(connection)) == (409, {})


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        ("choices", {"choice": "undo"}, 400),
        ("choices", {"choice": "x", "member": "x", "copy_set": "1"}, 400),
        ("choices", {"choice": "undo", "member": "99-00", "copy_set": "1"}, 409),
        ("trash/move", {"snapshot": "unknown"}, 409),
        ("trash/restore", {"image": ""}, 400),
    ],
)
def test_invalid_form_is_rejected(owner, path, fields, status):
    assert owner.send("POST", path, data=fields, headers={"origin": ORIGIN}).status_code == status


def test_trash_then_restore_single_file_and_all_files(site, app, owner, database, tmp_path):
    contents = {path: path.read_bytes() for path in (tmp_path / "imgs").rglob("*.jpg")}
    page = owner.press(owner.get("duplicates"), "Move 5 spare files to the trash")
    assert (read_report(page), list_files(tmp_path, "web")) == ("Moved 5 files to the trash.", [])
    assert f"sqlcbir trash {database} --empty" in page.text
    assert (len(parse_image_paths(owner.get(""))), parse_image_paths(owner.get("duplicates"))) == (5, [])
    public_page = FormClient(site, app).get("trash")
    assert parse_image_paths(public_page) == parse_image_paths(page) == [f"web/{name}" for name in ALL_NAMES]
    assert str(tmp_path) not in public_page.text
    page = owner.press(page, "Restore web/2.jpg")
    assert (read_report(page), list_files(tmp_path, "web")) == ("Restored 1 file.", ["2.jpg"])
    assert read_report(owner.press(page, "Restore all")) == "Restored 4 files."
    assert {path: path.read_bytes() for path in (tmp_path / "imgs").rglob("*.jpg")} == contents
    assert len(parse_image_paths(owner.get("duplicates"))) == 10


def test_only_reviewed_files_that_are_still_spare_are_trashed(owner, tmp_path):
    page = owner.get("duplicates")
    owner.press(page, "Keep both")  # As in a second tab.
    shutil.copy(tmp_path / "imgs/web/3.jpg", tmp_path / "imgs/web/new.jpg")
    ingest_library(tmp_path)
    os.remove(tmp_path / "imgs/originals/1.jpg")
    (tmp_path / "imgs/web/2.mov").write_bytes(b"video")
    report = read_report(owner.press(page, "to the trash"))
    assert list_files(tmp_path, "web") == ["0.jpg", "1.jpg", "2.jpg", "2.mov", "new.jpg"]
    assert report.startswith("Moved 2 files to the trash. Skipped 3 files:")
    assert re.search(r"web/0\.jpg: \w.*web/1\.jpg: \w.*web/2\.jpg: .*2\.mov", report)


def test_repeated_submissions_are_idempotent(owner, tmp_path):
    page = owner.get("duplicates")
    trash_page = owner.press(page, "to the trash")
    owner.press(trash_page, "Restore web/0.jpg")
    assert read_report(owner.press(page, "to the trash")) == "Moved 5 files to the trash."
    assert owner.press(trash_page, "Restore web/0.jpg").status_code < 500
    assert list_files(tmp_path, "web") == ["0.jpg"]


def test_restore_reports_an_occupied_path(owner, tmp_path):
    page = owner.press(owner.get("duplicates"), "to the trash")
    (tmp_path / "imgs/web/1.jpg").write_bytes(b"another file")
    assert read_report(owner.press(page, "Restore all")).startswith("Restored 4 files. Skipped 1 file: web/1.jpg: ")
    assert (tmp_path / "imgs/web/1.jpg").read_bytes() == b"another file"


def test_trash_is_paged_and_an_image_links_to_its_page(owner, monkeypatch):
    monkeypatch.setattr(trash, "PAGE_SIZE", 2)
    first_page = owner.press(owner.get("duplicates"), "to the trash")
    second_page = owner.get(find_link_url(first_page, 'rel="next"'))
    assert parse_image_paths(owner.get(find_link_url(owner.get("image/10"), ">the trash"))) == ["web/4.jpg"]
    assert parse_image_paths(owner.press(second_page, "Restore web/2.jpg")) == ["web/3.jpg", "web/4.jpg"]


def test_running_job_shows_progress_and_blocks_no_choice(owner, connection, monkeypatch):
    may_finish, trash_files = threading.Event(), core_trash.trash_files

    def trash_slowly(database, spares, originals, progress):
        progress("Moving files", 1200, 5000)
        may_finish.wait(60)
        return trash_files(database, spares, originals, progress)

    monkeypatch.setattr(core_trash, "trash_files", trash_slowly)
    page = owner.get("duplicates")
    progress_page = owner.submit(page, "to the trash")
    assert "Moving files: 1,200 of 5,000" in progress_page.text
    owner.press(page, "Keep both")
    may_finish.set()
    assert read_report(owner.wait_until_complete(progress_page)).startswith("Moved 4 files to the trash. Skipped 1")


def test_failed_job_shows_its_error(owner, monkeypatch):
    def raise_database_error(*arguments):
        raise DatabaseError("The disk is full.")

    monkeypatch.setattr(core_trash, "trash_files", raise_database_error)
    assert "The operation stopped. The disk is full." in owner.press(owner.get("duplicates"), "to the trash").text


def test_cancelled_job_stops_its_thread(site, owner, monkeypatch):
    has_stopped = threading.Event()

    def report_progress_forever(database, spares, originals, progress):
        try:
            while not has_stopped.wait(0.01):
                progress("Moving files", 0, 1)
        finally:
            has_stopped.set()

    async def cancel_other_tasks():
        """Do what `asyncio.run` does after Ctrl-C."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    monkeypatch.setattr(core_trash, "trash_files", report_progress_forever)
    owner.submit(owner.get("duplicates"), "to the trash")
    site.run(cancel_other_tasks())
    has_stopped_itself = has_stopped.wait(30)
    has_stopped.set()
    assert has_stopped_itself


def test_choice_is_written_to_a_rebuilt_database(owner, database, tmp_path):
    owner.press(owner.get("duplicates"), "Keep both")
    os.rename(database, tmp_path / "old.db")
    ingest_library(tmp_path)
    owner.press(owner.get("duplicates"), "Keep this one: web/2.jpg")
    with closing(sqlite3.connect(database)) as connection:
        assert read_choices(connection) == {"web/2.jpg": "keeper"}


@pytest.mark.parametrize(("format_version", "image_id"), [(1, 4090), (2, 1)])
def test_older_format_is_migrated_by_a_choice_and_not_by_a_page(open_site, tmp_path, format_version, image_id):
    path = shutil.copytree(DATA_DIRECTORY, tmp_path / "data") / f"format-{format_version}.db"
    site = open_site(path, metadata=CONFIGURATION)
    owner, root = sign_in(site, OwnerMiddleware(site.datasette.app(), 8001)), f"/-/cbir/{path.stem}"
    for page in "", "families", f"search?id={image_id}", f"image/{image_id}", "trash", "spares.txt":
        assert owner.get(f"{root}/{page}").status_code == 200
    page = owner.get(f"{root}/duplicates", kind="edit")
    assert path.read_bytes() == (DATA_DIRECTORY / path.name).read_bytes()
    assert "Undo my choice" in owner.press(page, "keep_all").text
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT value FROM cbir_meta WHERE key = 'format'").fetchall() == [(3,)]
