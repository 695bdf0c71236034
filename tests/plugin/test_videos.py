"""Videos on the pages, their range requests, and grouped searches."""

import asyncio
import html
import io
import os
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from datasette import Request
from PIL import Image

import sqlcbir
from datasette_sqlcbir.web import range_response
from sqlcbir.cli.owner_auth import OwnerMiddleware
from sqlcbir.filesystem.source_files import SourceFile
from tests.plugin.test_owner_actions import read_report, sign_in
from tests.support.html_parsing import find_link_url, parse_image_paths
from tests.support.review_library import ingest_library, list_files
from tests.support.synthetic_images import encode_to_bytes, make_textured_image
from tests.support.video_clips import make_scene, make_scenes, write_clip

CLIP_PATH = 'clips/<b>"a" #1.mp4'
TILE_PATHS = [CLIP_PATH, "clips/old.avi", "live/IMG_1.jpg", "photo.jpg"]
OPEN_SETTINGS = {"originals": True, "location": True}


@pytest.fixture(scope="module")
def library_template(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("videos")
    write_clip(root_directory / "imgs" / CLIP_PATH, make_scenes(range(4), 3))
    write_clip(root_directory / "imgs/clips/old.avi", make_scenes([10, 11], 4), codec="mpeg4")
    write_clip(root_directory / "imgs/live/IMG_1.mov", make_scenes([20], 2))
    Image.fromarray(make_scene(20)).save(root_directory / "imgs/live/IMG_1.jpg")
    Image.fromarray(make_scene(30)).save(root_directory / "imgs/photo.jpg")
    with closing(sqlite3.connect(root_directory / "photos.db")) as connection:
        sqlcbir.Collection(connection).ingest(root_directory / "imgs", video=True, workers=1)
    return root_directory


@pytest.fixture
def site(open_site):
    return open_site(metadata={"plugins": {"sqlcbir": OPEN_SETTINGS}})


@pytest.fixture
def find_id(connection):
    """A function that returns the id of the photo at a path, or of the last frame of the video there."""
    sql = "SELECT max(id) FROM cbir_images WHERE instr(path, 'imgs/' || ?) = 1"
    return lambda path: connection.execute(sql, (path,)).fetchone()[0]


def test_gallery_and_directory_counts_have_one_tile_for_each_video(site):
    page = site.get()
    assert parse_image_paths(page) == TILE_PATHS
    assert sorted(parse_image_paths(site.get(sort="newest"))) == TILE_PATHS
    assert re.findall(r"Video</span> ([^<]+)", page.text) == ["0:12", "0:08"]
    assert re.findall(r">(\w+) <small>(\d+)", page.text) == [("clips", "2"), ("live", "1")]
    assert "<b>" not in page.text
    assert parse_image_paths(site.get(name="IMG_1.mov")) == ["live/IMG_1.mov"]


@pytest.mark.parametrize("argument", ["name", "match"])
def test_filters_do_not_see_the_time_in_a_frames_path(site, argument):
    assert parse_image_paths(site.get(**{argument: "0"})) == []
    assert parse_image_paths(site.get(**{argument: "t"})) == ["photo.jpg"] * (argument == "name")
    assert parse_image_paths(site.get(**{argument: "old.avi"})) == ["clips/old.avi"]


def test_family_count_equals_its_number_of_tiles(site, connection):
    connection.execute("UPDATE cbir_images SET vq_code = 0")
    page = site.get("families")
    assert re.findall(r">(\d+) images?<", page.text) == ["4"]
    assert parse_image_paths(site.get(find_link_url(page, "Family 0"))) == TILE_PATHS


def test_result_gives_the_matched_time_and_its_page_plays_from_it(site, connection, find_id):
    frame_id = find_id(CLIP_PATH)
    (seconds,) = connection.execute("SELECT seconds FROM cbir_frames WHERE image_id = ?", (frame_id,)).fetchone()
    assert seconds >= 9
    results = site.get("search", id=frame_id)
    assert len(re.findall('class="cbir-result"', results.text)) == 4
    assert re.search(r"Video</span> ([^<]+)", results.text)[1] == f"at 0:{int(seconds):02}"
    page = site.get(find_link_url(results, 'data-action="about"'))
    assert re.search(rf'<video [^>]*/original/{frame_id}\?v=\w+#t={seconds:.3f}"', page.text)
    assert '<b>"' not in page.text
    assert "<title>old.avi" in site.get(find_link_url(page, 'rel="next"')).text
    assert '#t=7.250"' in site.get(f"image/{frame_id}", t=7.25).text
    assert site.get(f"image/{frame_id}", t="soon").status_code == 400


def test_live_photo_still_and_video_link_to_each_other(site, find_id):
    still_page = site.get(f"image/{find_id('live/IMG_1.jpg')}")
    assert "live/IMG_1.mov" not in parse_image_paths(still_page)
    video_page = site.get(find_link_url(still_page, "Live Photo's video"))
    assert "<video " in video_page.text
    assert "<title>IMG_1.jpg" in site.get(find_link_url(video_page, "Live Photo's still")).text


@pytest.mark.parametrize(
    ("header", "status", "expected_slice"),
    [
        ("bytes=0-0", 206, slice(0, 1)),
        ("bytes=10-2999", 206, slice(10, 3000)),
        ("bytes=100-", 206, slice(100, None)),
        ("bytes=100-99999999999999999999", 206, slice(100, None)),
        ("bytes=-500", 206, slice(-500, None)),
        ("bytes=-99999999", 206, slice(None)),
        ("bytes=99999999999999999999-", 416, slice(0)),
        ("bytes=-0", 416, slice(0)),
        *((header, 200, slice(None)) for header in ("", "bytes=5-2", "bytes=-", "bytes=0-1,5-6", "frames=0-1")),
    ],
)
def test_range_request(site, find_id, tmp_path, monkeypatch, header, status, expected_slice):
    monkeypatch.setattr(range_response, "BLOCK_BYTES", 1000)
    content = (tmp_path / "imgs" / CLIP_PATH).read_bytes()
    offsets = range(len(content))[expected_slice]
    content_range = f"bytes {offsets[0]}-{offsets[-1]}/{len(content)}" if offsets else f"bytes */{len(content)}"
    for method, body in ("GET", content[expected_slice]), ("HEAD", b""):
        response = site.request(method, f"original/{find_id(CLIP_PATH)}", headers={"range": header})
        assert (response.status_code, response.content) == (status, body)
        assert response.headers["content-length"] == str(len(offsets))
        assert response.headers.get("content-range") == (None if status == 200 else content_range)
        assert response.headers["content-type"] == "video/mp4"
        assert response.headers["x-content-type-options"] == "nosniff"


def test_if_range_with_another_etag_gets_the_whole_file(site, find_id):
    path = f"original/{find_id(CLIP_PATH)}"
    for etag, status in (site.get(path).headers["etag"], 206), ('"other"', 200):
        assert site.request("GET", path, headers={"range": "bytes=0-9", "if-range": etag}).status_code == status


@pytest.mark.parametrize("interruption", ["disconnect", "rewrite"])
def test_stream_sends_bounded_blocks_and_stops_when_interrupted(tmp_path, interruption):
    path, messages, is_disconnected = tmp_path / "large.mp4", [], asyncio.Event()
    path.write_bytes(bytes(5 * range_response.BLOCK_BYTES))

    async def receive():
        await is_disconnected.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        messages.append(message)
        if len(messages) == 3:
            is_disconnected.set() if interruption == "disconnect" else os.utime(path, (0, 0))
            await asyncio.sleep(0)

    request = Request({"method": "GET", "headers": []}, receive)
    response = range_response.RangeResponse(request, SourceFile.from_path(str(path)), "etag", "video/mp4", {})
    asyncio.run(response.asgi_send(send))
    assert [(len(message["body"]), message["more_body"]) for message in messages[1:]] == [(1 << 20, True)] * 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"location": True}, "may not be read from here"),
        ({"location": True, "originals": ["imgs/live"]}, "may not be read from here"),
        ({"originals": True}, "can hold its location"),
    ],
)
def test_frame_replaces_a_video_that_may_not_be_sent(open_site, find_id, tmp_path, monkeypatch, settings, reason):
    monkeypatch.chdir(tmp_path)
    site, frame_id = open_site(metadata={"plugins": {"sqlcbir": settings}}), find_id(CLIP_PATH)
    page = site.get(f"image/{frame_id}")
    assert reason in page.text
    assert "/original/" not in page.text
    assert (str(tmp_path) in page.text) == (settings.get("originals") is True)
    assert site.request("GET", f"original/{frame_id}", headers={"range": "bytes=0-"}).status_code == 404
    assert Image.open(io.BytesIO(site.get(f"large/{frame_id}").content)).format == "JPEG"


def test_video_with_other_bytes_of_the_same_size_is_not_sent(site, find_id, tmp_path):
    path = tmp_path / "imgs" / CLIP_PATH
    assert site.get(f"original/{find_id(CLIP_PATH)}").status_code == 200
    path.write_bytes(path.read_bytes()[::-1])
    assert site.get(f"original/{find_id(CLIP_PATH)}").status_code == 404


def test_container_that_browsers_do_not_play_is_a_download(site, find_id, tmp_path):
    page = site.get(f"image/{find_id('clips/old.avi')}")
    assert "<video " not in page.text
    response = site.get(find_link_url(page, "Download"))
    assert response.content == (tmp_path / "imgs/clips/old.avi").read_bytes()
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''old.avi"


def test_verdict_of_a_screenshot_names_the_video_and_links_to_its_time(site, tmp_path):
    scenes = [make_textured_image(seed, (320, 240)) for seed in range(2)]
    write_clip(tmp_path / "imgs/clips/trip.mp4", [np.asarray(scene) for scene in scenes for _ in range(40)])
    ingest_library(tmp_path)
    verdict = site.post("features.json", encode_to_bytes(scenes[1], "PNG"), verdict=1).json()["verdict"]
    seconds = int(re.search(r"This is from trip.mp4 at 0:0([4-7])\.", verdict)[1])
    assert f"clips/trip.mp4 at 0:0{seconds}" in verdict
    assert "imgs/" not in verdict
    assert f"#t={seconds}." in site.get(re.search(r'href="([^"]+)"', verdict)[1]).text


def test_review_chooses_trashes_and_restores_whole_videos(site, tmp_path):
    shutil.copy(tmp_path / "imgs" / CLIP_PATH, tmp_path / "imgs/clips/copy.mp4")
    ingest_library(tmp_path)
    names = list_files(tmp_path, "clips")
    owner = sign_in(site, OwnerMiddleware(site.datasette.app(), 8001))
    page = owner.get("duplicates")
    assert parse_image_paths(page) == [CLIP_PATH, "clips/copy.mp4"]
    assert owner.list_spares() == ["clips/copy.mp4"]
    assert owner.get(find_link_url(page, "side by side")).text.count("<video ") == 2
    page = owner.press(page, "Keep this one: clips/copy.mp4")
    trash_page = owner.press(page, "Move 1 spare file")
    assert read_report(trash_page) == "Moved 1 file to the trash."
    assert parse_image_paths(trash_page) == [CLIP_PATH]
    assert list_files(tmp_path, "clips") == ["copy.mp4", "old.avi"]
    assert parse_image_paths(owner.get("")) == ["clips/copy.mp4", *TILE_PATHS[1:]]
    assert "its file is in the trash" in owner.get(find_link_url(trash_page, "cbir-image")).text
    assert read_report(owner.press(trash_page, "Restore clips/")) == "Restored 1 file."
    assert list_files(tmp_path, "clips") == names


def test_video_tables_inherit_the_rule_on_images(open_site):
    site = open_site(metadata={"databases": {"photos": {"tables": {"cbir_images": {"allow": {"id": "ann"}}}}}})
    for table in "cbir_videos", "cbir_frames":
        assert [site.get(f"/photos/{table}", actor).status_code for actor in (None, "ann")] == [403, 200]


@pytest.mark.parametrize("group_by", ["id", "substr(path, 1, 8)"])
def test_search_page_keeps_group_by_in_its_links(site, connection, group_by):
    def parse_ids(page):
        return [int(image_id) for image_id in re.findall(r'class="cbir-result" data-id="(\d+)"', page.text)]

    expected_ids = [match.id for match in sqlcbir.Collection(connection).search(id=1, k=42, group_by=group_by)]
    assert len(expected_ids) != len(TILE_PATHS)
    page = site.get("search", id=1, k=2, group_by=group_by)
    assert parse_ids(page) == expected_ids[:2]
    assert f"<code>{group_by}</code>" in html.unescape(page.text)
    assert parse_ids(site.get(find_link_url(page, "Show more"))) == expected_ids
    assert parse_ids(site.get("search", id=1, offset=2, group_by=group_by)) == expected_ids[2:]
    assert "group_by=" not in find_link_url(page, "Remove the grouping")
