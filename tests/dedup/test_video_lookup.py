"""`lookup` of a video's frames, and `lookup --new` on videos."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.dedup.video import lookup
from tests.support.video_clips import FRAME_RATE, make_scenes, write_clip
from tests.support.video_motion import draw_background, make_moving_frames, make_pan_frames, open_library

VideoReader = pytest.importorskip("sqlcbir.imaging.video.reader").VideoReader

FRAMES = {"fixed": make_moving_frames(1, 1), "same-camera": make_moving_frames(1, 2), "pan": make_pan_frames(2)}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    with open_library(tmp_path_factory.mktemp("clips")) as photo_library:
        for name, frames in FRAMES.items():
            write_clip(photo_library.photo_directory / f"{name}.mp4", frames)
        photo_library.ingest(video=True, frame_interval=2)
        yield photo_library


@pytest.fixture
def library(tmp_path):
    with open_library(tmp_path) as photo_library:
        yield photo_library


def make_query(name, index, is_screenshot=False):
    frame = Image.fromarray(FRAMES[name][index])
    page = Image.new("RGB", (560, 380), "white")
    page.paste(frame, (40, 70))
    return page if is_screenshot else frame


def get_found(result):
    return [(os.path.basename(match.video), match.seconds) for match in result if match.kind != "shot"]


@pytest.mark.parametrize("is_screenshot", [False, True])
@pytest.mark.parametrize(("name", "index"), [("fixed", 11), ("fixed", 46), ("pan", 29)])
def test_frame_between_samples_names_its_video_once_and_its_time(clips, name, index, is_screenshot):
    result = clips.collection.lookup(make_query(name, index, is_screenshot))
    assert get_found(result) == [(f"{name}.mp4", pytest.approx(index / FRAME_RATE, abs=0.15))]
    assert len({match.video for match in result}) == len(result)
    assert (result.has_photo, result.has_file, result.caveat) == (True, False, "only as a frame of a video")


def test_another_clip_from_the_same_camera_is_not_claimed(clips):
    result = clips.collection.lookup(make_query("fixed", 11), where="path NOT LIKE '%/fixed.mp4#%'")
    assert [(match.video, match.kind) for match in result] == [("photos/same-camera.mp4", "shot")]


@pytest.mark.parametrize("originals", [True, False])
def test_clip_of_the_empty_scene_is_not_claimed(library, originals):
    write_clip(library.photo_directory / "empty.mp4", [np.asarray(draw_background(1, (320, 240)))] * 5)
    library.ingest(video=True)
    assert not library.collection.lookup(make_query("fixed", 11), originals=originals).has_photo


def test_frame_with_a_progress_bar_is_found(clips):
    query = make_query("pan", 29)
    query.paste("white", (10, 220, 310, 226))
    assert get_found(clips.collection.lookup(query)) == [("pan.mp4", 2.9)]


def test_file_that_may_not_be_read_gives_the_time_of_a_sample(clips, monkeypatch):
    monkeypatch.setattr(VideoReader, "decode_range", lambda *_: pytest.fail("The video was decoded."))
    assert get_found(clips.collection.lookup(make_query("pan", 20), originals=False)) == [("pan.mp4", 2)]


def test_decoding_stops_at_the_budget(clips, monkeypatch):
    monkeypatch.setattr(lookup, "_MAX_DECODED_PIXELS", 0)
    monkeypatch.setattr(lookup, "_MIN_PACKET_BUDGET", 5)
    converted_frames, convert_frame = [], VideoReader._convert_frame
    monkeypatch.setattr(
        VideoReader, "_convert_frame", lambda *values: converted_frames.append(1) or convert_frame(*values)
    )
    assert [match.video for match in clips.collection.lookup(make_query("pan", 9))] == ["photos/pan.mp4"]
    assert 0 < len(converted_frames) <= 5


def test_stored_frame_does_not_match_its_own_video(clips):
    ((frame_id,),) = clips.query("SELECT id FROM cbir_images WHERE path = 'photos/pan.mp4#t=2'")
    assert clips.collection.lookup(id=frame_id) == []


def test_video_and_time_are_in_every_output_format(clips, run_cli, monkeypatch):
    monkeypatch.chdir(clips.database_path.parent)
    make_query("pan", 29).save("query.png")
    assert "photos/pan.mp4 at 0:02" in run_cli("lookup", "photos.db", "query.png").stdout
    (result,) = json.loads(run_cli("lookup", "photos.db", "query.png", "--json").stdout)
    (row,) = csv.DictReader(io.StringIO(run_cli("lookup", "photos.db", "query.png", "--csv").stdout))
    for fields in result["matches"][0], row:
        assert (fields["video"], float(fields["seconds"])) == ("photos/pan.mp4", 2.9)
    sqlcbir.register(clips.connection, files=True)
    assert clips.query("SELECT video, seconds FROM cbir_lookup('query.png')") == [("photos/pan.mp4", 2.9)]


def test_live_photo_is_one_result(library):
    write_clip(library.photo_directory / "IMG_1.mov", FRAMES["pan"][:20])
    make_query("pan", 10).save(library.photo_directory / "IMG_1.jpg", quality=95)
    library.ingest(video=True)
    assert [match.path for match in library.collection.lookup(make_query("pan", 10))] == ["photos/IMG_1.jpg"]


@pytest.fixture
def card(library, tmp_path):
    """A card with a.mp4, which is stored in `library`."""
    (tmp_path / "card").mkdir()
    shutil.copy(write_clip(library.photo_directory / "a.mp4", make_scenes([1, 2])), tmp_path / "card")
    library.ingest(video=True)
    return tmp_path / "card"


def get_new_names(library, card, **options):
    return sorted(map(os.path.basename, library.collection.new_files(card, **options)))


def corrupt_file(path):
    stat_result = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


def test_new_omits_only_the_identical_video(library, card):
    write_clip(card / "encoded.mp4", make_scenes([1, 2]), codec="mpeg4")
    (card / "encoded.srt").write_text("subtitles")
    corrupt_file(type(card)(shutil.copy(card / "a.mp4", card / "same-size.mp4")))
    Image.fromarray(make_scenes([1])[0]).save(card / "frame.jpg")
    assert get_new_names(library, card) == ["encoded.mp4", "encoded.srt", "frame.jpg", "same-size.mp4"]
    assert "a.mp4" in get_new_names(library, card, where="0")


@pytest.mark.parametrize("change", ["delete", "corrupt", "link"])
def test_new_lists_a_video_whose_stored_file_is_not_intact(library, card, change):
    stored_path = library.photo_directory / "a.mp4"
    corrupt_file(stored_path) if change == "corrupt" else stored_path.unlink()
    if change == "link":
        stored_path.symlink_to(card / "a.mp4")
    assert get_new_names(library, card) == ["a.mp4"]


@pytest.mark.parametrize("companion", ["a.srt", "a.jpg"])
def test_new_lists_a_stored_video_with_its_new_companion(library, card, companion):
    (card / companion).write_text("new")
    assert get_new_names(library, card) == sorted(["a.mp4", companion])


def test_new_lists_the_sidecar_of_a_sony_clip(library, card):
    (card / "a.mp4").rename(card / "C0001.MP4")
    (card / "C0001M01.XML").write_text("<NonRealTimeMeta/>")
    assert get_new_names(library, card) == ["C0001.MP4", "C0001M01.XML"]


def test_new_lists_a_video_that_is_stored_only_on_the_card(library, card):
    (library.photo_directory / "a.mp4").unlink()
    shutil.copy(card / "a.mp4", card / "b.mp4")
    library.ingest(card)
    assert get_new_names(library, card) == ["a.mp4", "b.mp4"]
