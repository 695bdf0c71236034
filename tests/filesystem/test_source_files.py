"""Which paths may be opened."""

import os
from pathlib import Path

import pytest

from sqlcbir.filesystem.source_files import SourceFile, SourceFileResolver


@pytest.fixture
def resolver(tmp_path, monkeypatch):
    """A resolver that allows the directory `library`, which also contains the database."""
    monkeypatch.chdir(tmp_path)
    os.makedirs("library/album.jpg")
    os.mkdir("library2")
    for name in "photos.db", "photos.db-wal", "photos.db-shm", "photos.db-journal", "photos.db.jpg", "a.jpg":
        Path("library", name).write_bytes(b"data")
    Path("library2/b.jpg").write_bytes(b"data")
    os.symlink("a.jpg", "library/inside_link.jpg")
    os.symlink("../library2/b.jpg", "library/outside_link.jpg")
    os.symlink("photos.db-wal", "library/wal_link.jpg")
    os.link("library/photos.db", "library/hard_link.jpg")
    return SourceFileResolver(tmp_path / "library/photos.db", "library")


@pytest.mark.parametrize("name", ["a.jpg", "photos.db.jpg", "inside_link.jpg"])
def test_regular_file_in_allowed_directory_may_be_opened(resolver, name):
    assert isinstance(resolver.resolve_file(name, 4), SourceFile)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("../library2/b.jpg", "not_allowed"),
        ("../library2/missing.jpg", "not_allowed"),
        ("outside_link.jpg", "not_allowed"),
        ("album.jpg", "not_regular"),
        ("photos.db", "database"),
        ("photos.db-shm", "database"),
        ("photos.db-journal", "database"),
        ("wal_link.jpg", "database"),
        ("hard_link.jpg", "database"),
    ],
)
def test_unsafe_path_is_refused(resolver, name, expected):
    assert resolver.check_path(os.path.abspath(f"library/{name}")) == expected
    assert isinstance(resolver.resolve_file(name, 4), str)


@pytest.mark.parametrize(("name", "expected"), [("wal_link.jpg", "database"), ("a.jpg", None)])
def test_database_is_recognized_without_inode_numbers(resolver, name, expected):
    mode, _, *other_fields = os.stat(f"library/{name}")
    assert resolver.find_denial_reason(f"library/{name}", os.stat_result((mode, 0, *other_fields))) == expected
