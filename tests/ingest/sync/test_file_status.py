import itertools
import os
import shutil
from types import SimpleNamespace

import pytest

from tests.support.ingest_fixtures import make_block_image, patch_stat, write_file


@pytest.fixture
def ingested_library(library):
    library.write_images(**{"a": 1, "b": 2, "trip/c": 3, "trip/d": 4})
    library.ingest()
    return library


def test_only_prune_deletes_rows_and_ids_are_not_reused(ingested_library):
    (ingested_library.photo_directory / "a.jpg").unlink()
    shutil.rmtree(ingested_library.photo_directory / "trip")
    assert ingested_library.ingest() == {"unchanged": 1, "missing": 3}
    assert len(ingested_library.get_ids()) == 4
    assert ingested_library.ingest(prune=True) == {"unchanged": 1, "missing": 3, "pruned": 3}
    for table in ["clusters", "centroids", "thumbnails"]:
        assert ingested_library.query(f"SELECT DISTINCT image_id FROM cbir_{table}") == [(2,)]
    ingested_library.write_images(e=5)
    ingested_library.ingest()
    assert ingested_library.get_ids() == {"b": 2, "e": 5}


def test_prune_is_limited_to_root_paths(ingested_library):
    write_file(ingested_library.photo_directory / "trip 2/e.jpg", 5)
    ingested_library.ingest()
    for name in ["a.jpg", "trip/c.jpg"]:
        (ingested_library.photo_directory / name).unlink()
    shutil.rmtree(ingested_library.photo_directory / "trip 2")
    assert ingested_library.ingest(ingested_library.photo_directory / "trip", prune=True) == {
        "unchanged": 1,
        "missing": 1,
        "pruned": 1,
    }
    assert ingested_library.get_ids().keys() == {"a", "b", "trip/d", "trip 2/e"}


def test_prune_keeps_excluded_files_and_added_images(ingested_library):
    ingested_library.collection.add([("photos/drawn.jpg", make_block_image(9))])
    (ingested_library.photo_directory / "trip/c.jpg").unlink()
    assert ingested_library.ingest(prune=True, exclude=["trip", "a.*"]) == {
        "unchanged": 1,
        "excluded": 2,
        "excluded_but_stored": 3,
    }
    assert len(ingested_library.get_ids()) == 5


@pytest.mark.parametrize(("directory", "offline_count"), [("", 4), ("trip", 2)])
def test_empty_replacement_directory_marks_rows_offline(ingested_library, tmp_path, directory, offline_count):
    (ingested_library.photo_directory / directory).rename(tmp_path / "unplugged")
    write_file(ingested_library.photo_directory / directory / ".DS_Store", b"")
    report = ingested_library.ingest(prune=True)
    assert (report["offline"], report.get("missing"), len(ingested_library.get_ids())) == (offline_count, None, 4)


@pytest.mark.parametrize("extra_name", ["notes.txt", "stray.jpg"])
@pytest.mark.parametrize(("directory", "offline_count"), [("", 4), ("trip", 2)])
def test_unrelated_file_in_mount_point_does_not_cause_pruning(
    ingested_library, tmp_path, directory, offline_count, extra_name
):
    mount_point, expected_ids = ingested_library.photo_directory / directory, ingested_library.get_ids()
    mount_point.rename(tmp_path / "unplugged")
    write_file(mount_point / extra_name, 9)
    for _ in range(2):
        assert ingested_library.ingest(prune=True)["offline"] == offline_count
    shutil.rmtree(mount_point)
    (tmp_path / "unplugged").rename(mount_point)
    ingested_library.ingest(prune=True)
    assert ingested_library.get_ids().items() >= expected_ids.items()
    assert not ingested_library.get_statuses().keys() & expected_ids.values()
    (ingested_library.photo_directory / "trip/c.jpg").unlink()
    # A directory with rows from two volumes is pruned only with `force`, which also stores its identity again.
    assert ingested_library.ingest(prune=True, force=(directory, extra_name) == ("trip", "stray.jpg"))["pruned"] >= 1
    (ingested_library.photo_directory / "trip/d.jpg").unlink()
    assert ingested_library.ingest(prune=True)["pruned"] == 1


@pytest.fixture(params=["with directory identity", "without directory identity"])
def card_swapper(request, library, tmp_path, monkeypatch):
    """A function that swaps two memory cards at photos/. One has files 0 to 3, the other different files 2 to 9."""
    for index in range(4):
        os.utime(write_file(library.photo_directory / f"{index}.jpg", index), (index, index))
    for index in range(2, 10):
        write_file(tmp_path / f"out/{index}.jpg", 100 + index)
    if request.param == "without directory identity":
        card_path = str(library.photo_directory)
        patch_stat(monkeypatch, lambda path, _: {"st_dev": 77, "st_ino": 1} if path == card_path else {})
        monkeypatch.setattr(os.path, "ismount", card_path.__eq__)
        monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_fsid=77), raising=False)
    library.ingest()

    def swap_cards():
        library.photo_directory.rename(tmp_path / "swapped")
        (tmp_path / "out").rename(library.photo_directory)
        (tmp_path / "swapped").rename(tmp_path / "out")

    return swap_cards


def test_volumes_alternating_at_one_mount_point_keep_their_rows(library, card_swapper):
    expected_rows = library.query("SELECT id, path, hash FROM cbir_images ORDER BY id")
    card_swapper()
    assert library.ingest(prune=True) == {"added": 6, "offline": 4, "held_back": 2}
    assert library.ingest(prune=True) == {"unchanged": 6, "offline": 4, "held_back": 2}
    card_swapper()
    for _ in range(2):
        assert library.ingest(prune=True) == {"unchanged": 4, "offline": 6}
    assert (
        library.query("SELECT id, path, hash FROM cbir_images WHERE file_status IS NULL ORDER BY id") == expected_rows
    )


def test_partial_ingest_of_one_volume_keeps_rows_of_another(library, card_swapper):
    card_swapper()
    library.ingest(library.photo_directory / "9.jpg")
    library.ingest(exclude="[4-8].jpg")
    card_swapper()
    library.ingest(*library.photo_directory.iterdir())
    assert library.ingest(prune=True) == {"unchanged": 4, "offline": 1}


def test_force_accepts_different_volume_with_new_ids(library, card_swapper):
    card_swapper()
    assert library.ingest(prune=True, force=True) == {"added": 8, "missing": 4, "pruned": 4}
    assert min(library.get_ids().values()) == 5
    assert library.ingest() == {"unchanged": 8}


def test_recognized_directory_is_pruned_after_all_files_change(ingested_library):
    for name in "b", "trip/c", "trip/d":
        (ingested_library.photo_directory / f"{name}.jpg").unlink()
    ingested_library.write_images(a=7, e=8)
    assert ingested_library.ingest(prune=True) == {"added": 1, "changed": 1, "missing": 3, "pruned": 3}


def test_emptied_directory_is_pruned_by_suggested_force_option(ingested_library, run_cli):
    for file in ingested_library.photo_directory.rglob("*.jpg"):
        file.unlink()
    (ingested_library.photo_directory / "trip").rmdir()
    assert "Offline: 4" in (
        summary := run_cli("ingest", ingested_library.database_path, ingested_library.photo_directory, "--prune").stdout
    )
    assert "--prune --force" in summary
    assert (
        "Pruned: 4"
        in run_cli(
            "ingest", ingested_library.database_path, ingested_library.photo_directory, "--prune", "--force"
        ).stdout
    )


def test_missing_status_appears_in_python_sql_and_cli(ingested_library, run_cli):
    (ingested_library.photo_directory / "a.jpg").rename(query := ingested_library.base_directory / "a.jpg")
    ingested_library.ingest()
    assert ingested_library.get_statuses() == {1: "missing"}
    assert [match.file_status for match in ingested_library.collection.search(id=1, k=2)] == ["missing", None]
    assert '"file_status": "missing"' in ingested_library.query("SELECT cbir_search_json(NULL, 1, '{\"id\": 1}')")[0][0]
    assert (
        ingested_library.collection.info()["missing"],
        ingested_library.collection.lookup(query)[0].file_status,
    ) == (1, "missing")
    assert "missing" in run_cli("search", ingested_library.database_path, query).stdout
    assert "its file is missing" in run_cli("lookup", ingested_library.database_path, query).stderr
    query.rename(ingested_library.photo_directory / "a.jpg")
    assert (ingested_library.ingest(), ingested_library.get_statuses()) == ({"unchanged": 4}, {})


@pytest.mark.parametrize("rename_call_index", range(6))
def test_file_renamed_during_prune_keeps_row(ingested_library, rename_call_index):
    (ingested_library.photo_directory / "b.jpg").unlink()
    (ingested_library.photo_directory / "trip/c.jpg").rename(ingested_library.photo_directory / "trip/e.jpg")
    call_counter = itertools.count()

    def rename_files(*_):
        if next(call_counter) == rename_call_index:
            (ingested_library.photo_directory / "a.jpg").rename(ingested_library.photo_directory / "0.jpg")
            (ingested_library.photo_directory / "trip/e.jpg").rename(ingested_library.photo_directory / "1.jpg")

    ingested_library.ingest(prune=True, progress=rename_files)
    ingested_library.ingest(prune=True)
    assert sorted(ingested_library.get_ids().values()) == [1, 3, 4]


def test_missing_mount_point_marks_rows_offline(library, tmp_path, monkeypatch):
    library.write_images(**{"a": 1, "USB/b": 2})
    mount_point = library.photo_directory / "USB"
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(mount_point))
    library.ingest(mount_point)
    shutil.copy2(mount_point / "b.jpg", library.photo_directory / "copy.jpg")
    mount_point.rename(tmp_path / "unplugged")
    assert library.ingest(prune=True) == {"added": 2, "offline": 1, "copies_of_offline": 1}

    (tmp_path / "unplugged").rename(library.photo_directory / "USB 1")
    assert library.ingest() == {"moved": 1, "unchanged": 2}
    assert library.get_ids()["USB 1/b"] == 1


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_broken_directory_symlink_marks_rows_offline(ingested_library, tmp_path):
    shutil.rmtree(ingested_library.photo_directory / "trip")
    (ingested_library.photo_directory / "trip").symlink_to(tmp_path / "unplugged")
    assert ingested_library.ingest(prune=True)["offline"] == 2
    assert len(ingested_library.get_ids()) == 4


def test_unreadable_directory_is_reported_and_keeps_rows(ingested_library, monkeypatch):
    def make_denying_wrapper(function):
        def deny_access(path, **options):
            if "trip" in os.fspath(path).removeprefix(str(ingested_library.photo_directory)):
                raise PermissionError(13, "Permission denied", path)
            return function(path, **options)

        return deny_access

    with monkeypatch.context() as patch:  # File permissions do not apply to root.
        patch.setattr(os, "scandir", make_denying_wrapper(os.scandir))
        patch.setattr(os, "stat", make_denying_wrapper(os.stat))
        assert ingested_library.ingest(prune=True) == {"unchanged": 2, "offline": 2, "failed": 1}
    assert ingested_library.query("SELECT path, error FROM cbir_failures") == [
        ("photos/trip", "It cannot be read: Permission denied.")
    ]
    assert ingested_library.ingest() == {"unchanged": 4}
    assert ingested_library.query("SELECT * FROM cbir_failures") == []


def test_malformed_stored_paths_are_not_pruned(ingested_library):
    for image_id, path in enumerate(["photos/../../gone.jpg", "photos/nul\0.jpg", "/gone.jpg"], start=1):
        ingested_library.connection.execute("UPDATE cbir_images SET path = ? WHERE id = ?", (path, image_id))
    ingested_library.connection.execute("UPDATE cbir_images SET hash = NULL")
    assert "pruned" not in ingested_library.ingest(prune=True)
