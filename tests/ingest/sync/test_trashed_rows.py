import os
import sqlite3
from contextlib import closing

import pytest

from sqlcbir.errors import OptionError
from sqlcbir.filesystem.ignore_patterns import TRASH_DIRECTORY_NAME
from tests.support.ingest_fixtures import encode_block_image, write_file


@pytest.fixture
def trashed_file(library):
    """Ingest keeper.jpg, other.jpg and spare.jpg as ids 1 to 3, and trash the last."""
    library.write_images(keeper=1, other=2, spare=3)
    library.ingest()
    target = library.photo_directory / TRASH_DIRECTORY_NAME / "batch/spare.jpg"
    target.parent.mkdir(parents=True)
    (library.photo_directory / "spare.jpg").rename(target)
    library.query(
        "UPDATE cbir_images SET file_status = 'trashed' WHERE id = 3;"
        "INSERT INTO cbir_trash (image_id, directory, batch, relative_path, keeper_id, keeper_path,"
        " trashed_at, state)"
        " VALUES (3, 'photos', 'batch', 'spare.jpg', 1, 'photos/keeper.jpg', '2020-01-01 00:00:00', 'trashed')"
    )
    return target


@pytest.mark.parametrize("options", [{}, {"prune": True}, {"prune": True, "force": True}, {"exclude": "spare.jpg"}])
def test_ingest_leaves_trashed_row_unchanged(library, trashed_file, options):
    expected = library.query("SELECT * FROM cbir_images WHERE id = 3")
    (library.photo_directory / "other.jpg").unlink()
    assert library.ingest(**options)["missing"] == 1
    assert library.query("SELECT * FROM cbir_images WHERE id = 3") == expected


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_trash_is_skipped_as_root_or_through_symlink(library, trashed_file):
    (library.photo_directory / "file.jpg").symlink_to(trashed_file)
    (library.photo_directory / "directory").symlink_to(trashed_file.parent)
    for path in library.photo_directory, *library.photo_directory.iterdir(), trashed_file, trashed_file.parent:
        library.ingest(path)
    assert library.get_ids() == {"keeper": 1, "other": 2, "spare": 3}
    assert library.query("SELECT path FROM cbir_directories") == [("photos",)]


@pytest.mark.parametrize("suffix", [b"", b"new metadata"])
def test_trashed_row_is_not_moved_to_identical_file(library, trashed_file, suffix):
    write_file(library.photo_directory / "copy.jpg", encode_block_image(3) + suffix)
    assert library.ingest() == {"added": 1, "unchanged": 2, "litter": 1}
    assert (library.get_ids()["spare"], library.get_statuses()) == (3, {3: "trashed"})


@pytest.mark.parametrize(("source", "expected_id"), [("same", 4), ("different", 4), ("moved", 2), ("added", 4)])
def test_file_at_trashed_path_displaces_the_row(library, trashed_file, source, expected_id):
    path = library.photo_directory / "spare.jpg"
    if source == "moved":
        (library.photo_directory / "other.jpg").rename(path)
    elif source == "added":
        library.collection.add([("photos/spare.jpg", encode_block_image(9))])
    else:
        write_file(path, 3 if source == "same" else 9)
    library.ingest(prune=True)
    assert (library.get_ids()["spare"], library.get_ids()["spare.jpg (replaced, id 3)"]) == (expected_id, 3)
    assert library.get_statuses() == {3: "trashed"}
    assert library.query("SELECT image_id FROM cbir_trash") == [(3,)]


def test_remove_rejects_trashed_image(library, trashed_file):
    with pytest.raises(OptionError, match=r"spare\.jpg is in the trash.*trash DB --restore.*--empty"):
        library.collection.remove(library.photo_directory)
    assert len(library.get_ids()) == 3
    assert library.query("SELECT path FROM cbir_directories") == [("photos",)]


def test_remove_keeper_erases_its_path_from_the_trash_table(library, trashed_file):
    library.collection.remove(library.photo_directory / "keeper.jpg")
    assert b"keeper.jpg" not in library.database_path.read_bytes()


def test_publish_omits_trashed_images_and_private_tables(library, trashed_file, run_cli):
    library.query("INSERT INTO cbir_choices VALUES (1, 'keeper'); INSERT INTO cbir_symlinks VALUES ('photos/link.jpg')")
    run_cli("publish", library.database_path, published := library.base_directory / "published.db")
    with closing(sqlite3.connect(published)) as connection:
        assert connection.execute("SELECT id FROM cbir_images ORDER BY id").fetchall() == [(1,), (2,)]
        for table in "trash", "choices", "symlinks", "directories":
            assert connection.execute(f"SELECT * FROM cbir_{table}").fetchall() == []
    assert b"spare.jpg" not in published.read_bytes()
