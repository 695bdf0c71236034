import shutil

import pytest

from sqlcbir.ingest.sync.volumes import VolumeRegistry
from tests.support.ingest_fixtures import write_file


@pytest.fixture(params=["with directory identity", "without directory identity"])
def library(library, request, monkeypatch):
    if request.param == "without directory identity":  # As on XFS and on many network shares.
        monkeypatch.setattr(VolumeRegistry, "_read_identity", lambda self, directory: None)
    library.write_images(**{f"{2022 + index // 3}/{index}": index for index in range(9)})
    library.ingest()
    return library


def mount_backup(library, *omitted_names):
    original = library.photo_directory.rename(library.base_directory / "original")
    shutil.copytree(original, library.photo_directory, ignore=shutil.ignore_patterns(*omitted_names))


@pytest.mark.parametrize("first_path", ["", "2022"])
@pytest.mark.parametrize(("omitted_name", "offline_count"), [("2024", 3), ("8.jpg", 1)])
def test_partial_backup_is_pruned_only_with_force(library, omitted_name, offline_count, first_path):
    mount_backup(library, omitted_name)
    write_file(library.photo_directory / "2022/new.jpg", 20)
    library.ingest(library.photo_directory / first_path, prune=True)
    for _ in range(2):
        assert library.ingest(prune=True) == {"unchanged": 10 - offline_count, "offline": offline_count}
    assert library.ingest(prune=True, force=True)["pruned"] == offline_count


def test_original_volume_restores_rows_after_partial_backup(library):
    expected = library.get_ids()
    mount_backup(library, "2024")
    library.ingest(prune=True)
    shutil.rmtree(library.photo_directory)
    (library.base_directory / "original").rename(library.photo_directory)
    assert library.ingest(prune=True) == {"unchanged": 9}
    assert (library.get_ids(), library.get_statuses()) == (expected, {})


@pytest.mark.parametrize("is_copy", [False, True])
def test_deletion_from_original_or_complete_copy_is_pruned(library, is_copy):
    if is_copy:
        mount_backup(library)
        library.ingest()
    shutil.rmtree(library.photo_directory / "2024")
    assert library.ingest(prune=True) == {"unchanged": 6, "missing": 3, "pruned": 3}
