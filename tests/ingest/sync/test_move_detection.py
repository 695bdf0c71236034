import os
import random
import shutil

import pytest
from PIL import ImageOps

from sqlcbir.ingest.sync import move_detection
from tests.support.encoded_images import build_exif_block
from tests.support.ingest_fixtures import (
    encode_block_image,
    make_block_image,
    patch_stat,
    rewrite_preserving_mtime,
    write_file,
)
from tests.support.synthetic_images import encode_to_bytes as encode_photo
from tests.support.synthetic_images import make_textured_image


def rename_files(library, *renames):
    """Apply `renames`, each of the form "old>new", relative to photos/ and without ".jpg"."""
    for rename in renames:
        old_path, new_path = (library.photo_directory / f"{name}.jpg" for name in rename.split(">"))
        new_path.parent.mkdir(exist_ok=True)
        old_path.replace(new_path)


@pytest.fixture
def ingested_library(library, has_inodes):
    """A library with a.jpg, b.jpg and c.jpg ingested as ids 1, 2 and 3."""
    library.write_images(a=1, b=2, c=3)
    library.ingest()
    return library


@pytest.mark.parametrize(
    ("renames", "expected_ids", "expected_report"),
    [
        (["a>sub/z"], {"sub/z": 1, "b": 2, "c": 3}, {"moved": 1, "unchanged": 2}),
        (["a>t", "b>a", "t>b"], {"b": 1, "a": 2, "c": 3}, {"moved": 2, "unchanged": 1}),
        (["c>d", "b>c", "a>b"], {"b": 1, "c": 2, "d": 3}, {"moved": 3}),
        (["a>0", "b>a", "c>b"], {"0": 1, "a": 2, "b": 3}, {"moved": 3}),
        (["a>b"], {"b": 1, "b.jpg (replaced, id 2)": 2, "c": 3}, {"moved": 1, "missing": 1, "unchanged": 1}),
        (["b>a", "c>b"], {"a.jpg (replaced, id 1)": 1, "a": 2, "b": 3}, {"moved": 2, "missing": 1}),
    ],
)
def test_ids_follow_renamed_files(ingested_library, renames, expected_ids, expected_report):
    rename_files(ingested_library, *renames)
    assert ingested_library.ingest() == expected_report
    assert ingested_library.get_ids() == expected_ids


@pytest.mark.parametrize("seed", range(5))
def test_random_permutation_of_names_preserves_ids(library, seed):
    library.write_images(**{f"{index:02}": index for index in range(12)})
    library.ingest()
    names = [f"{index:02}" for index in random.Random(seed).sample(range(16), 12)]
    rename_files(library, *(f"{index:02}>t{index}" for index in range(12)))
    rename_files(library, *(f"t{index}>{name}" for index, name in enumerate(names)))
    library.ingest()
    assert library.get_ids() == {name: index + 1 for index, name in enumerate(names)}


def test_renamed_directory_is_not_decoded_again(ingested_library):
    stages = set()
    new_directory = ingested_library.photo_directory.rename(ingested_library.base_directory / "pictures")
    assert ingested_library.ingest(new_directory, progress=lambda stage, done, total: stages.add(stage)) == {"moved": 3}
    assert ingested_library.get_ids() == {"pictures/a": 1, "pictures/b": 2, "pictures/c": 3}
    assert "Extracting" not in stages


def test_copied_then_deleted_directory_is_detected_as_move(ingested_library):
    new_directory = shutil.copytree(
        ingested_library.photo_directory, ingested_library.base_directory / "pictures", copy_function=shutil.copy
    )
    shutil.rmtree(ingested_library.photo_directory)
    assert ingested_library.ingest(new_directory) == {"moved": 3}


def test_move_that_empties_directory_is_detected(ingested_library):
    rename_files(ingested_library, "a>../new/a", "b>../new/b", "c>../new/c")
    assert ingested_library.ingest(ingested_library.base_directory / "new") == {"moved": 3}


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_move_is_detected_when_old_directory_becomes_symlink(ingested_library):
    ingested_library.photo_directory.symlink_to(
        ingested_library.photo_directory.rename(ingested_library.base_directory / "big disk")
    )
    assert ingested_library.ingest() == {"moved": 3}


@pytest.mark.parametrize("copy_file", [shutil.copy, shutil.copy2, os.link])
def test_copy_gets_new_id(ingested_library, copy_file):
    copy_file(ingested_library.photo_directory / "b.jpg", ingested_library.photo_directory / "0.jpg")
    assert ingested_library.ingest() == {"added": 1, "unchanged": 3}
    assert ingested_library.get_ids() == {"a": 1, "b": 2, "c": 3, "0": 4}


REPLACEMENT_CASES = {
    "brighter": (lambda image: image.point(lambda level: 1.2 * level), True),
    "cropped": (lambda image: image.crop((100, 60, 500, 340)), True),
    "grey and mirrored": (lambda image: ImageOps.mirror(image.convert("L")), True),
    "another photo": (lambda image: make_textured_image(2), False),
}


@pytest.mark.parametrize("thumbnails", [True, False])
@pytest.mark.parametrize("preserve_original", [os.rename, shutil.copy2])
@pytest.mark.parametrize("case_name", REPLACEMENT_CASES)
def test_new_file_at_old_path_keeps_id_only_if_edit(library, case_name, preserve_original, thumbnails):
    transform, is_edit = REPLACEMENT_CASES[case_name]
    file = write_file(library.photo_directory / "a.jpg", encode_photo(make_textured_image(1), "JPEG"))
    library.ingest(thumbnails=thumbnails)
    preserve_original(file, library.photo_directory / "old.jpg")
    write_file(file, encode_photo(transform(make_textured_image(1)), "JPEG"))
    assert library.ingest(thumbnails=thumbnails) == {"added": 1, "changed" if is_edit else "moved": 1}
    assert library.get_ids() == ({"a": 1, "old": 2} if is_edit else {"old": 1, "a": 2})


@pytest.mark.parametrize(("seed", "expected_report"), [(1, {"changed": 1}), (2, {"added": 1, "missing": 1})])
def test_reused_name_with_different_capture_time_keeps_id_only_if_edit(library, seed, expected_report):
    write_file(
        library.photo_directory / "a.jpg",
        encode_photo(make_textured_image(1), "JPEG", exif=build_exif_block(DateTimeOriginal="2019:01:02 03:04:05")),
    )
    library.ingest()
    write_file(
        library.photo_directory / "a.jpg",
        encode_photo(make_textured_image(seed), "JPEG", exif=build_exif_block(DateTimeOriginal="2019:01:02 03:04:15")),
    )
    assert library.ingest() == expected_report


def test_overwriting_with_other_stored_image_does_not_take_id(ingested_library):
    ingested_library.write_images(b=1)
    assert ingested_library.ingest() == {"added": 1, "unchanged": 2, "missing": 1}


def test_ids_follow_files_with_new_names_and_metadata(ingested_library):
    rename_files(ingested_library, "b>a", "c>b")
    for name, seed in ("a", 2), ("b", 3):
        write_file(
            ingested_library.photo_directory / f"{name}.jpg",
            encode_photo(make_block_image(seed), "JPEG", comment="Holiday"),
        )
    # Without inodes, a replaced file looks edited, so use new names.
    if not os.stat(ingested_library.photo_directory).st_ino:
        rename_files(ingested_library, "a>x", "b>y")
    assert ingested_library.ingest(prune=True) == {"moved": 2, "missing": 1, "pruned": 1}
    assert sorted(ingested_library.get_ids().values()) == [2, 3]
    assert ingested_library.ingest() == {"unchanged": 2}


def test_ids_follow_shifted_sequence_of_names(library, has_inodes):
    library.write_images(**{f"{index:02}": index for index in range(1, 31)})
    library.ingest()
    rename_files(library, *(f"{index:02}>{index + 1:02}" for index in range(30, 0, -1)))
    library.write_images(**{"01": 99})
    assert library.ingest() == {"added": 1, "moved": 30}
    assert library.get_ids() == {"01": 31} | {f"{index + 1:02}": index for index in range(1, 31)}


def test_displaced_row_is_restored_or_pruned(ingested_library):
    (ingested_library.photo_directory / "a.jpg").rename(ingested_library.base_directory / "in the bin.jpg")
    rename_files(ingested_library, "b>a")
    ingested_library.ingest()
    (ingested_library.base_directory / "in the bin.jpg").rename(ingested_library.photo_directory / "restored.jpg")
    ingested_library.ingest()
    assert (ingested_library.get_ids(), ingested_library.get_statuses()) == ({"restored": 1, "a": 2, "c": 3}, {})
    rename_files(ingested_library, "c>a")
    assert ingested_library.ingest(prune=True) == {"moved": 1, "unchanged": 1, "missing": 1, "pruned": 1}


def test_id_follows_original_instead_of_backup(ingested_library):
    (ingested_library.photo_directory / "backup").mkdir()
    shutil.copy2(ingested_library.photo_directory / "a.jpg", ingested_library.photo_directory / "backup")
    rename_files(ingested_library, "a>y/a")
    ingested_library.ingest()
    assert (ingested_library.get_ids()["y/a"], ingested_library.get_ids()["backup/a"]) == (1, 4)


@pytest.mark.parametrize("copy_count", [1, 2])
def test_identical_files_keep_ids_in_copied_library(library, has_inodes, copy_count):
    for name in "z/a", "m/a", "m/b", "a":  # This makes the id order differ from the path order.
        os.utime(write_file(library.photo_directory / f"{name}.jpg", 1), (1, 1))
        library.ingest()
    original_ids, old_directory = library.get_ids(), library.photo_directory
    for name in ["between", "new"][-copy_count:]:
        new_directory = shutil.copytree(old_directory, library.base_directory / name)
        shutil.rmtree(old_directory)
        old_directory = new_directory
    assert library.ingest(old_directory) == {"moved": 4}
    assert library.get_ids() == {f"new/{name}": image_id for name, image_id in original_ids.items()}


def test_move_across_volumes_is_detected_with_empty_parent(library):
    write_file(library.base_directory / "old/photos/a.jpg", 1)
    library.ingest(library.base_directory / "old/photos")
    shutil.copytree(library.base_directory / "old/photos", library.base_directory / "new", copy_function=shutil.copy)
    shutil.rmtree(library.base_directory / "old/photos")
    assert library.ingest(library.base_directory / "new") == {"moved": 1}


def test_changes_with_same_size_and_mtime_are_detected(library, has_inodes):
    upright, rotated = (
        encode_photo(make_block_image(1), "JPEG", exif=build_exif_block(orientation)) for orientation in (1, 6)
    )
    for name, content in {
        "a.bmp": encode_block_image(2, "BMP"),
        "b.bmp": encode_block_image(3, "BMP"),
        "c.jpg": upright,
    }.items():
        os.utime(write_file(library.photo_directory / name, content), (1, 1))
    library.ingest()
    rewrite_preserving_mtime(library.photo_directory / "c.jpg", rotated)
    for old_name, new_name in ("a", "t"), ("b", "a"), ("t", "b"):
        (library.photo_directory / f"{old_name}.bmp").rename(library.photo_directory / f"{new_name}.bmp")
    assert library.ingest() == {"moved": 2, "changed": 1}
    assert library.get_ids() == {"b.bmp": 1, "a.bmp": 2, "c": 3}
    assert library.query("SELECT width FROM cbir_images WHERE id = 3") == [(36,)]


def test_changed_inodes_do_not_cause_reads(library, monkeypatch):
    for seed in range(3):
        os.utime(write_file(library.photo_directory / f"{seed}.jpg", seed), (seed, seed))
    library.ingest()
    patch_stat(monkeypatch, lambda path, status: {"st_ino": status.st_ino + 1000})
    monkeypatch.delattr(move_detection, "compute_file_hash")
    assert library.ingest() == {"unchanged": 3}


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_row_is_pruned_when_file_becomes_symlink(ingested_library):
    (ingested_library.photo_directory / "b.jpg").unlink()
    (ingested_library.photo_directory / "b.jpg").symlink_to("a.jpg")
    ingested_library.write_images(a=9)
    assert ingested_library.ingest(prune=True) == {"changed": 1, "unchanged": 1, "missing": 1, "pruned": 1}


def test_stat_calls_are_linear_in_identical_file_count(library, monkeypatch):
    library.write_images(**{f"old/{index:03}": 1 for index in range(200)})
    library.ingest()
    original_ids = library.get_ids()
    (library.photo_directory / "old").rename(library.photo_directory / "new")
    stat_calls, real_stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: stat_calls.append(path) or real_stat(path, **options))
    assert library.ingest() == {"moved": 200}
    assert len(stat_calls) < 20 * 200
    assert library.get_ids() == {name.replace("old", "new"): image_id for name, image_id in original_ids.items()}


def test_renamed_identical_files_keep_their_ids(library):
    library.write_images(a=1, b=1, c=1)
    library.ingest()
    rename_files(library, "a>z", "c>y")
    library.ingest()
    assert library.get_ids() == {"z": 1, "b": 2, "y": 3}


def test_copy_does_not_take_offline_row(library, tmp_path):
    library.write_images(a=1, b=2, c=3)
    library.ingest()
    library.photo_directory.rename(tmp_path / "unplugged")
    library.photo_directory.mkdir()
    local_copy = shutil.copytree(tmp_path / "unplugged", library.base_directory / "local")
    assert library.ingest(local_copy) == {"added": 3, "copies_of_offline": 3}
    assert library.get_ids().items() >= {"a": 1, "b": 2, "c": 3}.items()
    library.collection.remove(local_copy)
    assert library.ingest(local_copy, force=True) == {"moved": 3}


def test_file_moved_outside_root_keeps_id_when_path_is_reused(library):
    library.write_images(a=1)
    library.ingest()
    rename_files(library, "a>../archive/a")
    library.write_images(a=2)
    assert library.ingest() == {"added": 1, "missing": 1}
    library.ingest(library.base_directory / "archive")
    assert library.get_ids() == {"archive/a": 1, "a": 2}


def test_file_does_not_take_row_of_added_image(library):
    library.collection.add([("upload", write_file(library.photo_directory / "a.jpg", 1).read_bytes())])
    assert library.ingest() == {"added": 1}
    assert library.get_ids() == {"upload": 1, "a": 2}
