"""Production configurations: behind nginx with a base_url and basic authentication, and with the real models."""

import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from datasette import __version__
from playwright.sync_api import expect

import sqlcbir
from benchmarks.server import run_server
from sqlcbir.drawing.scenes import draw_samples
from tests.plugin.browser.actions import drag_mouse, upload_image, wait_for_results

PUBLISHING_DOCS = (Path(__file__).parents[3] / "docs/publishing.md").read_text("utf-8")
NGINX_CONFIG_TEMPLATE = (
    "daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {} server {{ {} }} }}"
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_listener(command, port, directory):
    with subprocess.Popen(list(map(str, command)), cwd=directory) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@pytest.fixture
def proxied_url(archive_database, tmp_path):
    """The gallery URL behind nginx, configured from the code blocks in docs/publishing.md."""
    if not (nginx := shutil.which("nginx")):
        pytest.skip("no nginx on PATH")
    datasette_port, nginx_port = find_free_port(), find_free_port()
    (location,), (settings, *_) = (
        re.findall(rf"```{kind}\n(.*?)```", PUBLISHING_DOCS, re.DOTALL) for kind in ("nginx", "yaml")
    )
    location = location.replace("8001", str(datasette_port)).replace("/etc/nginx", str(tmp_path))
    temp_path_directives = " ".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        NGINX_CONFIG_TEMPLATE.format(temp_path_directives, f"listen 127.0.0.1:{nginx_port}; {location}")
    )
    (tmp_path / "photos.passwords").write_text("ann:{PLAIN}secret\n")
    (tmp_path / "site.yaml").write_text(settings.replace("/srv/photos", str(archive_database.parent / "imgs")))
    datasette_command = [
        sys.executable,
        "-m",
        "datasette",
        archive_database,
        "-c" if __version__ >= "1" else "-m",
        "site.yaml",
    ]
    with (
        run_listener(
            [*datasette_command, "--setting", "base_url", "/gallery/", "-p", datasette_port], datasette_port, tmp_path
        ),
        run_listener([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], nginx_port, tmp_path),
    ):
        yield f"http://127.0.0.1:{nginx_port}/gallery/-/cbir/archive"


def assert_exports_have_paths(page):
    """Fetch the JSON and CSV exports of the Datasette `page`. On 1.0, the CSV export is a form."""
    for suffix in ".json", ".csv":
        control = page.locator(f"a[href*='{suffix}'], form[action$='{suffix}']").first
        url = control.evaluate("node => node.href ?? `${node.action}?${new URLSearchParams(new FormData(node))}`")
        response = page.request.get(url)
        assert (response.status, "html" in response.headers["content-type"]) == (200, False), response.url
        assert "imgs/" in response.text()


def test_workflows_behind_nginx(open_page, proxied_url, archive_database):
    assert open_page().request.get(proxied_url).status == 401
    page, failed_urls = open_page(http_credentials={"username": "ann", "password": "secret"}), []
    page.on(
        "response",
        lambda response: response.status > 401 and "favicon" not in response.url and failed_urls.append(response.url),
    )
    page.goto(proxied_url)
    upload_image(page, (archive_database.parent / "imgs/camera/large.jpg").read_bytes())
    expect(page.get_by_role("heading", name="You have this.")).to_be_visible()
    page.locator(".cbir-result [data-action=like]").nth(3).press("Enter")
    expect(page.get_by_role("list", name="More like")).to_be_visible()
    page.locator(".cbir-lookup-result a").first.click()
    expect(page.locator(".cbir-zoom img")).to_have_js_property("naturalWidth", 3264)
    page.get_by_role("link", name="By sketch").click()
    for stroke in range(16):  # The URL of a complex sketch must fit nginx's length limit.
        page.get_by_role("group", name="Paint").get_by_role("button").nth(stroke).click()
        page.get_by_label("Brush").fill("20")
        drag_mouse(page, page.locator("canvas"), (stroke / 17 + 0.03, 0.02), (1 - stroke * 7 % 16 / 17, 0.98))
    wait_for_results(page)
    page.reload()
    expect(page.locator(".cbir-result")).to_have_count(40)
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".cbir-spare")).to_contain_text("web/small.jpg")
    page.goto(f"{proxied_url}/search?id=1&k=3")
    page.get_by_role("link", name="View this search as SQL").click()
    expect(page.locator("td img")).to_have_count(3)
    assert_exports_have_paths(page)
    page.goto(proxied_url.replace("/-/cbir", "") + "/cbir_images?_size=3")
    page.get_by_role("link", name="width", exact=True).first.click()  # Sorts by that column.
    assert_exports_have_paths(page)
    assert failed_urls == []


def test_text_and_subject_search_with_real_models(page, tmp_path):
    for module in "transformers", "sentencepiece":
        pytest.importorskip(module, reason="needs the subject and text extras")
    draw_samples(tmp_path / "imgs")
    files = [
        file for directory in sorted((tmp_path / "imgs").iterdir()) for file in sorted(directory.glob("*.jpg"))[:2]
    ]
    with closing(sqlite3.connect(tmp_path / "photos.db")) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(*files, subject=True, text=True)
        text_matches = collection.search(text="a flower", k=40)
        subject_matches = collection.search(files[0], weights="subject=1", k=40)
    assert "flower" in text_matches[0].path
    with run_server(tmp_path / "photos.db", "--subject") as gallery_url:
        page.goto(gallery_url)
        page.get_by_placeholder("Describe a photo").fill("a flower")
        page.keyboard.press("Enter")
        expect(page.locator(".cbir-result b")).to_have_text([f"{match.score:.3f}" for match in text_matches])
        page.wait_for_load_state()
        upload_image(page, files[0].read_bytes())
        expect(page.locator(".cbir-lookup-result")).to_be_visible()
        page.get_by_role("button", name="Same subject").click()
        expect(page.locator(".cbir-result b")).to_have_text([f"{match.score:.3f}" for match in subject_matches])
