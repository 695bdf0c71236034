"""`duplicates` and the trash on whole videos."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from sqlcbir.dedup.video import duplicates
from sqlcbir.dedup.video.signature import compare_signatures, compute_signature
from sqlcbir.store.database import Database
from sqlcbir.store.trash import write_choices
from tests.support.video_clips import make_scene, make_scenes, write_clip
from tests.support.video_motion import make_moving_frames, open_library


@pytest.fixture
def library(tmp_path):
    with open_library(tmp_path) as photo_library:
        yield photo_library


def get_groups(library, **options):
    groups = library.collection.duplicates(**options)
    return [[(member.path.removeprefix("photos/"), member.kind, member.spare) for member in group] for group in groups]


def get_spares(library, **options):
    return [path for group in get_groups(library, **options) for path, _, is_spare in group if is_spare]


@pytest.fixture
def photos(library):
    """The directory of `library`, with a.mp4 and the identical z/b.mp4, which have three frames each."""
    directory = library.photo_directory
    write_clip(directory / "a.mp4", make_scenes([1, 2, 3]))
    (directory / "z").mkdir()
    shutil.copy(directory / "a.mp4", directory / "z/b.mp4")
    library.ingest(video=True)
    return directory


def get_frame_ids(library, name):
    return [row[0] for row in library.query(f"SELECT id FROM cbir_images WHERE path GLOB '*/{name}#*' ORDER BY id")]


def test_identical_video_is_spare_and_no_frame_is_listed(library, photos):
    expected = [[("a.mp4", None, False), ("z/b.mp4", "identical", True)]]
    assert get_groups(library) == get_groups(library, kind="identical") == get_groups(library, kind="shot") == expected
    assert get_spares(library, originals=False) == []


def test_prefer_and_among_select_the_keeper(library, photos):
    assert get_spares(library, prefer="b.mp4") == ["a.mp4"]
    assert get_spares(library, among="path LIKE 'photos/z/%'") == ["a.mp4"]
    assert get_spares(library, where="path LIKE 'photos/a%'") == []


def protect_by_choice(library, name):
    write_choices(Database(library.connection), {get_frame_ids(library, os.path.basename(name))[-1]: "keep"})


def protect_by_video_reference(library, name):
    library.query("CREATE TABLE IF NOT EXISTS notes (video REFERENCES cbir_videos (id))")
    library.query(f"INSERT INTO notes SELECT id FROM cbir_videos WHERE path = 'photos/{name}'")


def protect_by_frame_reference(library, name):
    library.query("CREATE TABLE IF NOT EXISTS notes (frame REFERENCES cbir_images (id))")
    library.query(f"INSERT INTO notes VALUES ({get_frame_ids(library, os.path.basename(name))[-1]})")


def protect_by_sibling(suffix):
    return lambda library, name: (library.photo_directory / name).with_suffix(suffix).write_text(name)


def protect_by_link(library, name):
    (library.photo_directory / f"{name}-link").symlink_to(library.photo_directory / name)


PROTECTIONS = [
    protect_by_choice,
    protect_by_video_reference,
    protect_by_frame_reference,
    protect_by_link,
    *map(protect_by_sibling, [".srt", ".HEIC", ".dng"]),
]


@pytest.mark.parametrize("protect", PROTECTIONS)
def test_protected_video_is_neither_spare_nor_trashed(library, photos, protect):
    earlier_groups = library.collection.duplicates()
    protect(library, "z/b.mp4")
    assert get_spares(library) in ([], ["a.mp4"])
    report = library.collection.trash_spares(groups=earlier_groups)
    assert (report.files, len(report.skipped)) == ([], 1)


def test_video_with_changed_bytes_and_equal_size_and_mtime_is_not_spare(library, photos):
    stat_result = (photos / "a.mp4").stat()
    (photos / "a.mp4").write_bytes((photos / "a.mp4").read_bytes()[:-1] + b"\x55")
    os.utime(photos / "a.mp4", ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert get_spares(library) == []


def test_trash_restore_and_empty_move_the_file_with_all_frames(library, photos):
    collection, size = library.collection, (photos / "a.mp4").stat().st_size
    rows_sql = "SELECT id, path, file_status FROM cbir_images"
    initial_rows = library.query(rows_sql)
    (file,) = collection.trash_spares().files
    assert (file.path, file.keeper_path, file.size) == ("photos/z/b.mp4", "photos/a.mp4", size)
    assert collection.list_trash() == [file]
    assert not (photos / "z/b.mp4").exists()
    library.ingest()
    assert [status for _, _, status in library.query(rows_sql)] == [None] * 3 + ["trashed"] * 3
    assert get_groups(library) == []
    assert collection.restore_files().files == [file]
    assert library.query(rows_sql) == initial_rows
    assert (photos / "z/b.mp4").read_bytes() == (photos / "a.mp4").read_bytes()
    collection.trash_spares()
    assert len(collection.empty_trash().files) == 1
    assert library.query(rows_sql) == initial_rows[:3]
    assert library.query("SELECT path FROM cbir_videos") == [("photos/a.mp4",)]
    assert [path.name for path in photos.rglob("*.mp4")] == ["a.mp4"]


def test_empty_retains_a_video_whose_keeper_was_encoded_again(library, photos):
    (file,) = library.collection.trash_spares().files
    write_clip(photos / "a.mp4", make_scenes([1, 2, 3]), codec="mpeg4")
    assert len(library.collection.empty_trash().skipped) == 1
    library.ingest()
    assert "same bytes" in library.collection.empty_trash().skipped[0].reason
    assert (photos.parent / file.trash_path).exists()


def test_trashed_video_is_restored_after_its_first_frame_was_deleted(library, photos):
    (file,) = library.collection.trash_spares().files
    library.query(f"DELETE FROM cbir_images WHERE id = {file.id}")
    assert [restored.path for restored in library.collection.restore_files().files] == [file.path]
    assert (photos / "z/b.mp4").read_bytes() == (photos / "a.mp4").read_bytes()


def test_restore_displaces_a_video_that_took_the_path(library, photos):
    library.collection.trash_spares()
    write_clip(photos / "z/b.mp4", make_scenes([7]))
    library.ingest()
    assert len(library.collection.restore_files().skipped) == 1
    (photos / "z/b.mp4").unlink()
    assert len(library.collection.restore_files().files) == 1
    assert get_spares(library) == ["z/b.mp4"]


@pytest.mark.parametrize(("state", "frame_count"), [("moving", 6), ("restoring", 6), ("deleting", 3)])
def test_interrupted_operation_is_recovered_for_all_frames(library, photos, state, frame_count):
    (file,) = library.collection.trash_spares().files
    library.query(f"UPDATE cbir_trash SET state = '{state}'")
    (photos.parent / file.trash_path).rename(photos.parent / ("deleted" if state == "deleting" else file.path))
    assert library.collection.list_trash() == []
    assert library.query("SELECT file_status FROM cbir_images") == [(None,)] * frame_count
    assert library.query("SELECT file_status FROM cbir_videos") == [(None,)] * (frame_count // 3)


def test_reencode_is_a_copy_and_trim_is_an_edit_and_neither_is_spare(library, monkeypatch):
    directory, frames = library.photo_directory, make_moving_frames(1, 1)
    write_clip(directory / "original.mp4", frames)
    write_clip(directory / "small.avi", [frame[::2, ::2].copy() for frame in frames], codec="mpeg4")
    write_clip(directory / "trim.mkv", frames[13:37])
    write_clip(directory / "same-camera.mp4", make_moving_frames(1, 2))
    library.ingest(video=True)
    copies = [("original.mp4", None, False), ("small.avi", "copy", False)]
    assert get_groups(library) == [copies]
    decoded_paths, read_signature = [], duplicates._read_signature
    monkeypatch.setattr(
        duplicates, "_read_signature", lambda video: decoded_paths.append(video.path) or read_signature(video)
    )
    assert get_groups(library, kind="edit") == [[*copies, ("trim.mkv", "edit", False)]]
    assert len(decoded_paths) == len(set(decoded_paths)) == 4


@pytest.mark.parametrize(("step", "offset"), [(1, 0), (3, 1)])
def test_signature_of_a_lower_frame_rate_is_a_copy(step, offset):
    frames = [(index / 30, Image.fromarray(frame)) for index, frame in enumerate(make_moving_frames(1, 1))]
    match = compare_signatures(compute_signature(frames), compute_signature(frames[offset::step]))
    assert (match.kind, match.is_trim) == ("copy", False)


def test_signature_with_an_added_fade_is_an_edit():
    frames = make_moving_frames(1, 1)
    faded = [(frame * min(0.7 + index / 10, 1)).astype(np.uint8) for index, frame in enumerate(frames)]
    first, second = (compute_signature(enumerate(map(Image.fromarray, clip))) for clip in (frames, faded))
    assert compare_signatures(first, second).kind == "edit"


@pytest.mark.parametrize("has_fade", [False, True])
def test_motionless_clips_from_one_camera_are_not_grouped(library, has_fade):
    gains = np.minimum(np.arange(30) / 15, 1) if has_fade else np.ones(30)
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(0, 2, (30, 64, 96, 3))
        frames = ((make_scene(1) + noise).clip(0, 255) * gains[:, None, None, None]).astype(np.uint8)
        write_clip(library.photo_directory / f"{seed}.mp4", list(frames))
    library.ingest(video=True)
    assert get_groups(library, kind="edit") == []


def test_clips_that_share_only_an_introduction_are_not_grouped(library):
    for seed in 2, 3:
        frames = make_moving_frames(1, 1)[:30] + make_moving_frames(1, seed)[:15]
        write_clip(library.photo_directory / f"{seed}.mp4", frames)
    library.ingest(video=True)
    assert get_groups(library, kind="edit") == []
