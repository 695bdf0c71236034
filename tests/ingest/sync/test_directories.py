import os
import shutil

import pytest

from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_directories, read_symlinks
from tests.support.ingest_fixtures import write_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def test_root_directories_are_stored_by_real_path(library):
    library.write_images(**{"trip/a": 1})
    write_file(library.base_directory / "café/b.jpg", 2)
    (library.base_directory / "alias").symlink_to("café")
    library.ingest(
        library.photo_directory,
        library.base_directory / "alias",
        write_file(library.base_directory / "single/c.jpg", 3),
    )
    assert read_directories(Database(library.connection)) == ["café", "photos"]


def test_skipped_and_root_symlinks_are_stored_until_deleted(library):
    library.write_images(a=1)
    names = ["named.jpg", "photos/excluded.jpg", "photos/no_extension", "photos/redundant.jpg"]
    for name in names:
        (library.base_directory / name).symlink_to(library.photo_directory / "a.jpg")
    (library.photo_directory / "directory").symlink_to(library.photo_directory)
    library.ingest(library.photo_directory, library.base_directory / "named.jpg", exclude="excluded.jpg")
    assert read_symlinks(Database(library.connection)) == names
    for name in "named.jpg", "photos/redundant.jpg":
        (library.base_directory / name).unlink()
    library.ingest()
    assert read_symlinks(Database(library.connection)) == names[:3]


def test_unchanged_rescan_writes_nothing(library):
    library.write_images(a=1)
    (library.photo_directory / "link.jpg").symlink_to("a.jpg")
    library.ingest()
    change_count = library.connection.total_changes()
    assert library.ingest() == {"unchanged": 1}
    assert library.connection.total_changes() == change_count


def test_remove_directory_erases_its_name_and_symlinks(library):
    library.write_images(a=1)
    directory = write_file(library.base_directory / "secret/nested/b.jpg", 2).parent
    (directory / "shortcut.jpg").symlink_to(library.photo_directory / "a.jpg")
    library.ingest(library.photo_directory, directory)
    shutil.rmtree(directory.parent)
    assert library.collection.remove(directory.parent) == 1
    assert read_directories(Database(library.connection)) == ["photos"]
    assert not any(name in library.database_path.read_bytes() for name in (b"secret", b"nested", b"shortcut"))


def test_remove_by_id_erases_symlink_name(library):
    (library.photo_directory / "shortcut.jpg").symlink_to(write_file(library.base_directory / "pool/a.jpg", 1))
    library.ingest()
    assert library.collection.remove(id=1) == 1
    assert b"shortcut" not in library.database_path.read_bytes()


@pytest.mark.parametrize("operation", ["remove", "prune"])
def test_directory_row_is_deleted_with_last_image(library, operation):
    library.write_images(**{"a": 1, "secret/b": 2})
    library.ingest(library.photo_directory, library.photo_directory / "secret")
    shutil.rmtree(library.photo_directory / "secret")
    library.collection.remove(id=2) if operation == "remove" else library.ingest(prune=True)
    assert b"secret" not in library.database_path.read_bytes()
