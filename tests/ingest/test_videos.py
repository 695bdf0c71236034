"""Ingest, removal and publication of videos."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image

import sqlcbir
from sqlcbir.errors import OptionError
from sqlcbir.imaging import formats
from sqlcbir.ingest.extraction import worker_client
from tests.support.video_clips import make_scene, make_scenes, write_audio, write_clip

TAGS = {"creation_time": "2024-04-13T17:03:00Z", "location": "+47.3764+008.5446/"}


@pytest.fixture
def photos(library):
    """The directory of `library`, in which a.mp4 and b.mkv are ingested, with three frames and two."""
    directory = library.photo_directory
    write_clip(directory / "a.mp4", make_scenes([1, 2, 3]), tags=TAGS)
    write_clip(directory / "b.mkv", make_scenes([4, 5]))
    assert library.ingest(video=True) == {"added": 2, "videos": 2, "frames": 5}
    return directory


def get_frames(library):
    sql = "SELECT image_id, video.path, seconds FROM cbir_frames JOIN cbir_videos AS video ON video.id = video_id"
    return {image_id: (path.removeprefix("photos/"), seconds) for image_id, path, seconds in library.query(sql)}


def test_frames_are_stored_with_their_video_and_found(library, photos):
    assert library.query("SELECT path, duration, width, height, size, taken_at FROM cbir_videos LIMIT 1") == [
        ("photos/a.mp4", 6, 96, 64, (photos / "a.mp4").stat().st_size, "2024-04-13 17:03:00")
    ]
    assert library.query("SELECT path FROM cbir_images WHERE id = 2") == [("photos/a.mp4#t=2",)]
    assert library.query("SELECT image_id FROM cbir_metadata WHERE latitude = 47.3764") == [(1,), (2,), (3,)]
    assert library.query("SELECT count(*) FROM cbir_thumbnails JOIN cbir_keypoints USING (image_id)") == [(5,)]
    assert get_frames(library)[library.collection.search(make_scene(5))[0].id] == ("b.mkv", 2)


def test_option_is_remembered_until_it_is_turned_off(library, photos):
    write_clip(photos / "c.mov", make_scenes([6]))
    assert library.ingest() == {"added": 1, "unchanged": 2, "videos": 1, "frames": 1}
    write_clip(photos / "d.mov", make_scenes([7]))
    library.ingest(video=False, prune=True)
    assert library.ingest() == {"not_photos": {".mp4": 1, ".mkv": 1, ".mov": 2}}
    assert len(get_frames(library)) == 6
    assert not library.get_statuses()


def test_swapped_and_renamed_videos_keep_their_frames_without_decoding(library, photos):
    for old_name, new_name in ("a.mp4", "c.mp4"), ("b.mkv", "a.mp4"), ("c.mp4", "b.mkv"):
        (photos / old_name).rename(photos / new_name)
    assert library.ingest() == {"moved": 2}
    assert library.query("SELECT path FROM cbir_images WHERE id IN (1, 5)") == [
        ("photos/b.mkv#t=0",),
        ("photos/a.mp4#t=2",),
    ]
    os.utime(photos / "a.mp4", (1, 1))
    assert library.ingest() == {"unchanged": 2}


def test_new_video_at_the_path_of_a_moved_one_does_not_take_its_frames(library, photos):
    (photos / "b.mkv").rename(photos / "c.mkv")
    write_clip(photos / "b.mkv", make_scenes([6]))
    library.ingest()
    frames = get_frames(library)
    assert [frames[4], frames[5], frames[6]] == [("c.mkv", 0), ("c.mkv", 2), ("b.mkv", 0)]
    assert not library.get_statuses()


def test_edited_video_loses_its_obsolete_frames(library, photos):
    write_clip(photos / "a.mp4", make_scenes([1]), tags=TAGS)
    assert library.ingest()["changed"] == 1
    assert get_frames(library) == {1: ("a.mp4", 0), 4: ("b.mkv", 0), 5: ("b.mkv", 2)}
    assert library.query("SELECT count(*) FROM cbir_images") == [(3,)]


def test_deleted_video_is_missing_until_it_is_pruned(library, photos):
    (photos / "a.mp4").unlink()
    assert library.ingest() == {"missing": 1, "unchanged": 1}
    assert library.query("SELECT id FROM cbir_images WHERE file_status = 'missing'") == [(1,), (2,), (3,)]
    assert library.ingest(prune=True)["pruned"] == 1
    assert library.query("SELECT path FROM cbir_videos") == [("photos/b.mkv",)]
    assert library.query("SELECT id FROM cbir_images") == [(4,), (5,)]


def test_videos_of_an_unmounted_drive_are_offline_and_not_pruned(library, photos):
    photos.rename(unmounted := photos.with_name("unmounted"))
    photos.mkdir()
    assert library.ingest(prune=True) == {"offline": 2}
    photos.rmdir()
    unmounted.rename(photos)
    assert library.ingest() == {"unchanged": 2}
    assert not library.get_statuses()


def test_partial_video_and_missing_rows_are_repaired(library, photos):
    library.query("DELETE FROM cbir_images WHERE id = 1; DELETE FROM cbir_thumbnails WHERE image_id = 5")
    assert library.ingest() == {"unchanged": 2, "videos": 2, "frames": 5}
    assert sorted(get_frames(library)) == [2, 3, 4, 5, 6]
    assert library.query("SELECT count(*) FROM cbir_thumbnails") == [(5,)]
    assert library.ingest() == {"unchanged": 2}


def test_frame_interval_resamples_stored_videos_and_is_remembered(library, photos):
    write_clip(photos / "b.mkv", make_scenes(range(80), 0.1))
    library.ingest(frame_interval=0.1)
    assert sum(path == "b.mkv" for path, _ in get_frames(library).values()) == 80
    assert library.ingest() == {"unchanged": 2}


@pytest.mark.parametrize(
    "options", [{"frame_interval": 0}, {"frame_interval": "x"}, {"frame_interval": 1, "video": False}]
)
def test_invalid_frame_interval_is_rejected(library, options):
    with pytest.raises(OptionError, match="interval"):
        library.ingest(**options)


def test_sidecar_changes_the_date_of_a_stored_video(library, photos):
    (photos / "b.mkv.json").write_text(json.dumps({"photoTakenTime": {"timestamp": "86400"}}))
    library.ingest()
    assert library.query("SELECT taken_at FROM cbir_images WHERE id > 3") == [("1970-01-02 00:00:00",)] * 2
    assert library.ingest() == {"unchanged": 2, "not_photos": {".json": 1}}


def test_frames_get_a_model_channel_without_thumbnails(library, photos, model):
    library.query("DELETE FROM cbir_thumbnails")
    report = library.ingest(subject=True, thumbnails=False)
    assert (report["subject_added"], report.get("without_subject")) == (5, None)
    assert library.collection.search(make_scene(5), weights="subject=1")[0].id == 5


def test_names_like_a_frame_are_other_images(library, photos):
    Image.fromarray(make_scene(8)).save(photos / "a.mp4#t=2.jpg")
    (added_id,) = library.collection.add({"photos/a.mp4#t=2": make_scene(9)})
    library.ingest()
    assert get_frames(library)[library.collection.search(make_scene(2))[0].id] == ("a.mp4", 2)
    assert library.collection.remove(photos / "a.mp4") == 1
    assert library.query("SELECT id, path FROM cbir_images WHERE id > 5") == [
        (added_id, "photos/a.mp4#t=2"),
        (added_id + 1, "photos/a.mp4#t=2.jpg"),
    ]


@pytest.mark.parametrize("selection", [{"id": 2}, {"where": "path GLOB '*.mp4#t=4'"}])
def test_removing_a_frame_erases_its_video_and_a_rescan_leaves_it_out(library, photos, selection):
    assert library.collection.remove(**selection) == 1
    assert b"a.mp4" not in (library.base_directory / "photos.db").read_bytes()
    library.collection.ingest()
    assert sorted(get_frames(library)) == [4, 5]


def test_bad_files_are_reported_once_and_audio_is_not_a_failure(library):
    directory = library.photo_directory
    os.truncate(path := write_clip(directory / "cut.mkv", make_scenes([1, 2])), path.stat().st_size // 2)
    (directory / "list.mp4").write_text("ffconcat version 1.0\nfile cut.mkv\n")
    write_audio(directory / "song.mp4", has_cover=True)
    for _ in range(2):
        assert library.ingest(video=True) == {"failed": 2, "not_photos": {"audio": 1}}


def test_source_code_and_audio_are_no_findings_of_an_audit(library):
    directory = library.photo_directory
    write_clip(directory / "00001.MTS", make_scenes([1]))
    (directory / "zeroed.mts").write_bytes(bytes(5000))
    (directory / "index.mts").write_text("export const count = 1;\n")
    write_audio(directory / "song.mp4")
    counts = library.ingest(video=True)
    assert (counts["videos"], counts["failed"], counts["not_photos"]) == (1, 1, {"audio": 1, "TypeScript": 1})
    report = library.collection.audit("unreadable")
    assert ([finding.path for finding in report], report.notes) == (["photos/zeroed.mts"], [])


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("os._exit(9)", "crashed"),
        ("time.sleep(600)", "hung"),
        ("[time.sleep(0.2) or report() for _ in range(8)]", None),
    ],
)
def test_decoder_fault_fails_one_video_and_slow_progress_does_not(library, faulty_decoder, monkeypatch, fault, kind):
    (faulty_decoder / "sitecustomize.py").write_text(
        "import os, time, sqlcbir.ingest.extraction.video as module\n"
        "extract = module.extract_video\n"
        "def extract_video(file, task, report):\n"
        f"    if 'faulty.mp4' in task.source: {fault}\n"
        "    return extract(file, task, report)\n"
        "module.extract_video = extract_video\n"
    )
    monkeypatch.setattr(worker_client, "DECODE_TIMEOUT_SECONDS", 1.5)
    for name in "faulty.mp4", "good.mp4":
        write_clip(library.photo_directory / name, make_scenes([1]))
    assert library.ingest(video=True)["added"] == (1 if kind else 2)
    assert library.query("SELECT path, kind FROM cbir_failures") == ([("photos/faulty.mp4", kind)] if kind else [])


@pytest.mark.parametrize(
    ("name", "date", "seconds", "is_linked"),
    [
        ("IMG.jpg", "2024:04:13 19:03:01", 3, True),
        ("IMG.jpg", None, 3, True),
        ("IMG.jpg", "2024:04:13 19:10:00", 3, False),
        ("IMG.jpg", None, 8, False),
        ("IMG.1.jpg", None, 3, False),
    ],
)
def test_live_photo_is_linked_to_its_still(library, name, date, seconds, is_linked):
    directory, exif = library.photo_directory, Image.Exif()
    exif.get_ifd(0x8769).update({0x9003: date} if date else {})
    Image.fromarray(make_scene(1)).save(directory / name, exif=exif)
    write_clip(directory / "IMG.MOV", make_scenes([1], seconds), tags=TAGS)
    library.ingest(video=True)
    assert library.query("SELECT still_image_id FROM cbir_videos") == [(1 if is_linked else None,)]


def test_frame_is_no_duplicate_and_does_not_vouch_for_a_photo(library, photos, tmp_path):
    shutil.copy(photos / "a.mp4", photos / "copy.mp4")
    (card := tmp_path / "card").mkdir()
    ((jpeg,),) = library.query("SELECT jpeg FROM cbir_thumbnails WHERE image_id = 1")
    (card / "frame.jpg").write_bytes(jpeg)
    assert library.collection.new_files(card) == [str(card / "frame.jpg")]
    (photos / "frame.jpg").write_bytes(jpeg)
    library.ingest()
    groups = library.collection.duplicates(kind="edit")
    assert not [member for group in groups for member in group if "#t=" in member.path]


def test_published_copy_has_no_private_directory_or_excluded_video(tmp_path, run_cli):
    directory = tmp_path / "home-of-ann" / "Movies"
    for seed, name in enumerate(["a.mp4", "secret.mp4"]):
        write_clip(directory / name, make_scenes([seed]), tags=TAGS)
    run_cli("ingest", database := tmp_path / "a.db", directory, "--video")
    run_cli("ingest", database, directory, "--exclude", "secret.mp4")
    run_cli("publish", database, copy := tmp_path / "public.db")
    assert not any(word in copy.read_bytes() for word in (b"of-ann", b"secret"))
    with closing(sqlite3.connect(copy)) as connection:
        assert connection.execute("SELECT path, inode FROM cbir_videos").fetchall() == [("a.mp4", None)]
        assert connection.execute("SELECT path FROM cbir_images").fetchall() == [("a.mp4#t=0",)]


def test_messages_name_the_flag_and_the_extra(tmp_path, run_cli, monkeypatch):
    write_clip(tmp_path / "clips/a.mp4", make_scenes([1]))
    assert "Videos skipped: 1. Add --video" in run_cli("ingest", tmp_path / "a.db", tmp_path / "clips").output
    monkeypatch.setattr(formats, "_is_installed", lambda name: False)
    assert "sqlcbir[video]" in run_cli("ingest", tmp_path / "b.db", tmp_path / "clips", "--video").output
    assert not (tmp_path / "b.db").exists()
    with pytest.raises(OptionError, match=r"sqlcbir\[video\]"), closing(sqlite3.connect(":memory:")) as connection:
        sqlcbir.Collection(connection).ingest(tmp_path / "clips", video=True)
