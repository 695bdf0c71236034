import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from PIL import Image

import sqlcbir
from tests.support.copy_pair import JPEG, SMALL_JPEG


class DedupWorkspace:
    """A working directory with the database photos.db and the image directory lib/."""

    def __init__(self, connection, executor):
        self.connection, self.collection, self._executor = connection, sqlcbir.Collection(connection), executor

    def save(self, name, content, **options):
        """Write `content`, an image or bytes, to the path `name`. Each mtime is one second after the previous one."""
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(path, **({"quality": 92} | options if path.suffix == ".jpg" else options))
        else:
            path.write_bytes(content)
        self._last_mtime = getattr(self, "_last_mtime", 1_600_000_000) + 1
        os.utime(path, (self._last_mtime, self._last_mtime))
        return path

    def ingest(self, **options):
        return self.collection.ingest("lib", executor=self._executor, workers=1, **options)

    def list_groups(self, **options):
        """Return the duplicate groups as (name, kind, spare) tuples. The first member's kind is "keeper"."""
        return [
            [
                (member.path.removeprefix("lib/"), member.kind if index else "keeper", member.spare)
                for index, member in enumerate(group)
            ]
            for group in self.collection.duplicates(**options)
        ]

    def list_spares(self, **options):
        """Return the sorted names of the spare files."""
        return sorted(name for group in self.list_groups(**options) for name, _, is_spare in group if is_spare)


@pytest.fixture(scope="session")
def _shared_executor():
    """A single-thread executor, which keeps one decoder process alive for the whole session."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture
def workspace(tmp_path, monkeypatch, _shared_executor):
    monkeypatch.chdir(tmp_path)
    with closing(apsw.Connection("photos.db")) as connection:
        connection.pragma("synchronous", "off")
        yield DedupWorkspace(connection, _shared_executor)


@pytest.fixture
def pair(workspace):
    """Image 1 is the keeper lib/a.jpg, and image 2 is the spare lib/web/small.jpg."""
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/web/small.jpg", SMALL_JPEG)
    workspace.ingest()
    return workspace


@pytest.fixture
def other_file_system(tmp_path):
    """An empty directory on another file system than `tmp_path`."""
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs /dev/shm as a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)
