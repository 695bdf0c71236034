"""The video player and the audit page, in a browser."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from benchmarks.server import run_server
from tests.plugin.browser.actions import upload_image
from tests.plugin.browser.conftest import expect
from tests.support.synthetic_images import encode_to_bytes, make_textured_image
from tests.support.video_clips import make_scenes, write_clip

SCENE_SIZE = 320, 240


@pytest.fixture(scope="module")
def video_url(tmp_path_factory, browser):
    root_directory = tmp_path_factory.mktemp("videos")
    frames = [frame for seed in range(2) for frame in [np.asarray(make_textured_image(seed, SCENE_SIZE))] * 40]
    clip_path = write_clip(root_directory / "imgs/a.webm", frames, codec="libvpx-vp9")
    shutil.copy(clip_path, root_directory / "imgs/b.webm")
    write_clip(root_directory / "imgs/unplayable.mkv", make_scenes([1, 2]), codec="mpeg2video")
    for name in "blank.png", "blank copy.png":
        Image.new("RGB", SCENE_SIZE, "gray").save(root_directory / "imgs" / name)
    with closing(sqlite3.connect(root_directory / "videos.db")) as connection:
        sqlcbir.Collection(connection).ingest(root_directory / "imgs", video=True, workers=1)
    with run_server(root_directory / "videos.db") as url:
        yield url


def test_screenshot_leads_to_a_player_at_its_time(page, video_url):
    page.goto(video_url)
    upload_image(page, encode_to_bytes(make_textured_image(1, SCENE_SIZE), "JPEG"))
    expect(page.get_by_role("heading", name="This is from")).to_be_visible()
    page.locator(".cbir-lookup-result").get_by_role("link", name="a.webm at").click()
    player = page.locator("video")
    expect(player).to_have_js_property("videoWidth", SCENE_SIZE[0])
    assert "?t=" in page.url
    assert 4 <= player.evaluate("player => player.currentTime") < 8
    expect(page.get_by_text("cannot play the video")).to_be_hidden()
    url = page.url
    player.press("ArrowRight")
    player.press("Space")
    page.wait_for_function("document.querySelector('video').played.length")
    assert page.url == url


def test_unplayable_video_offers_its_download(page, video_url):
    page.goto(video_url)
    page.get_by_role("link", name="About unplayable.mkv").click()
    expect(page.get_by_text("cannot play the video")).to_be_visible()
    expect(page.get_by_role("link", name="Download")).to_be_visible()


@pytest.mark.parametrize("has_javascript", [False, True])
def test_audit_finding_links_to_its_photo(open_page, video_url, has_javascript):
    page = open_page(java_script_enabled=has_javascript)
    page.goto(f"{video_url}/audit?name={'blank' if has_javascript else ''}")
    page.locator("#audit-low_information").get_by_role("link", name="blank.png").press("Enter")
    expect(page.get_by_role("heading", name="blank.png")).to_be_visible()


@pytest.mark.skipif("SQLCBIR_AXE" not in os.environ, reason="set SQLCBIR_AXE to axe-core's axe.min.js")
def test_pages_fit_a_phone_and_pass_axe(phone, video_url):
    page_paths = "", "image/1", "search?id=1&group_by=id", "duplicates", "duplicates?compare=1", "audit", "audit?name=x"
    for path in page_paths:
        phone.goto(f"{video_url}/{path}")
        expect(phone.locator("#cbir-progress")).to_have_count(0)
        assert phone.evaluate("document.documentElement.scrollWidth") <= 360, path
        phone.add_script_tag(content=Path(os.environ["SQLCBIR_AXE"]).read_text())
        violations = phone.evaluate("axe.run('#cbir')")["violations"]
        assert [(violation["id"], violation["nodes"][0]["html"]) for violation in violations] == [], path
