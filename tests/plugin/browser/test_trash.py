"""The owner's review in a browser: choices, the trash and restoring."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import sqlcbir
from benchmarks.server import run_server
from tests.support.review_library import create_library, ingest_library, list_files


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("library")
    create_library(root_directory)
    shutil.copy(root_directory / "imgs/originals/3.jpg", root_directory / "imgs/web/3-large.jpg")
    ingest_library(root_directory)
    return root_directory


@pytest.fixture(scope="module")
def owner_url(library, browser):
    with run_server(library / "photos.db", with_token=True) as url:
        yield url


@pytest.mark.parametrize("has_javascript", [True, False])
def test_choice_survives_back_and_a_second_tab_then_trash_and_restore(open_page, owner_url, library, has_javascript):
    page = open_page(java_script_enabled=has_javascript, viewport={"width": 700, "height": 500})
    page.goto(owner_url)
    assert "token" not in page.url
    page.get_by_role("link", name="Duplicates").click()
    group = page.get_by_role("group").filter(has_text="3-large.jpg")
    page.get_by_role("button", name="Keep this one: web/3-large.jpg").press("Enter")
    expect(group).to_be_focused()
    expect(group).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(group.get_by_role("link", name="Compare")).to_be_focused()

    page.go_back()
    second_tab = page.context.new_page()
    second_tab.goto(page.url)
    for tab in page, second_tab:
        expect(tab.locator(".cbir-spare", has_text="originals/3.jpg")).to_be_visible()
    second_tab.get_by_role("button", name="Keep both").first.click()
    expect(second_tab.get_by_role("button", name="Move 5 spare files")).to_be_visible()

    page.get_by_role("button", name="Move 6 spare files").click()
    report = page.get_by_role("status")
    expect(report).to_contain_text("Moved 5 files to the trash. Skipped 1 file: web/0.jpg")
    expect(report).to_be_focused()
    assert list_files(library, "web") == ["0.jpg", "3-large.jpg"]
    page.get_by_role("button", name="Restore originals/3.jpg").click()
    expect(report).to_contain_text("Restored 1 file.")
    page.get_by_role("button", name="Restore all").click()
    expect(report).to_contain_text("Restored 4 files.")
    assert (len(list_files(library, "originals")), len(list_files(library, "web"))) == (5, 6)

    page.get_by_role("link", name="Duplicates").first.click()
    for remaining_count in 1, 0:
        page.get_by_role("button", name="Undo my choice").first.click()
        expect(page.get_by_role("button", name="Undo my choice")).to_have_count(remaining_count)
    expect(page.locator(".cbir-spare", has_text="3-large.jpg")).to_be_visible()


def test_review_above_1000_images_shows_progress_and_survives_back(page, tmp_path):
    database = create_library(tmp_path)
    generator = np.random.default_rng(0)
    with closing(sqlite3.connect(database)) as connection, connection:
        images = {f"noise/{n}": Image.fromarray(generator.integers(0, 256, (16, 16), np.uint8)) for n in range(1000)}
        sqlcbir.Collection(connection).add(images)
    with run_server(database, with_token=True) as url:
        page.goto(url)
        with page.expect_response("**/duplicates") as response:
            page.get_by_role("link", name="Duplicates").click()
        assert "cbir-progress" in response.value.text()
        expect(page.get_by_role("button", name="Move 5 spare files")).to_be_visible(timeout=120_000)
        page.get_by_role("button", name="Keep both").first.click()
        expect(page.get_by_role("button", name="Move 4 spare files")).to_be_visible()
        page.get_by_role("link", name="Compare these").last.click()
        page.get_by_role("button", name="Keep both").click()
        for _ in range(2):
            # A page from the back/forward cache reloads itself, which would abort the next navigation.
            expect(page.get_by_role("button", name="Undo my choice")).to_be_visible()
            page.wait_for_load_state()
            page.go_back()
        page.get_by_role("button", name="Move 3 spare files").click()
        expect(page.get_by_role("status")).to_contain_text("Moved 3 files")
    assert list_files(tmp_path, "web") == ["0.jpg", "4.jpg"]


def test_form_from_another_local_port_is_denied(page, owner_url, gallery_url, library):
    page.goto(owner_url)
    page.get_by_role("link", name="Duplicates").click()
    form = page.locator("form", has_text="to the trash")
    form_html = form.evaluate("form => (form.setAttribute('action', form.action), form.outerHTML)")
    page.goto(gallery_url)
    page.locator(".cbir-page").evaluate("(element, html) => (element.innerHTML = html)", form_html)
    with page.expect_response("**/trash/move") as response:
        page.get_by_role("button", name="to the trash").click()
    assert "sqlcbir_owner_" in response.value.request.header_value("cookie")
    assert (response.value.status, len(list_files(library, "web"))) == (403, 6)


def test_cookie_alone_cannot_write_for_a_browser_with_javascript(page, owner_url, library):
    with page.expect_response("**/write_key.js?*"):
        page.goto(owner_url)
    assert "write_key" not in page.url
    page.get_by_role("link", name="Duplicates").click()
    expect(page.get_by_role("button", name="to the trash")).to_be_visible()
    page.evaluate("localStorage.clear()")
    with page.expect_response("**/trash/move") as response:
        page.get_by_role("button", name="to the trash").click()
    assert "sqlcbir_owner_" in response.value.request.header_value("cookie")
    assert (response.value.status, len(list_files(library, "web"))) == (403, 6)
