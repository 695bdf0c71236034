"""Helpers that create a directory of small, distinct images next to a database, and inspect the result."""

import io
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
from PIL import Image

import sqlcbir


def make_block_image(seed):
    """Return a 48x36 image of random color blocks, determined by `seed`."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((48, 36), Image.Resampling.NEAREST)


def encode_block_image(seed, image_format="JPEG"):
    buffer = io.BytesIO()
    make_block_image(seed).save(buffer, image_format)
    return buffer.getvalue()


def write_file(path, content):
    """Write `content`, which is bytes or the seed of an image, to `path`. An existing file gets a later mtime."""
    path.parent.mkdir(parents=True, exist_ok=True)
    old_mtime_ns = path.stat().st_mtime_ns if path.exists() else None
    path.write_bytes(content if isinstance(content, bytes) else encode_block_image(content))
    if old_mtime_ns is not None:
        os.utime(path, ns=(old_mtime_ns + 10**10, old_mtime_ns + 10**10))
    return path


def rewrite_preserving_mtime(path, content):
    """Overwrite `path` in place with `content`, changing its ctime but not its mtime."""
    old_stat = path.stat()
    while path.stat().st_ctime_ns == old_stat.st_ctime_ns:  # File system timestamps may have a coarse resolution.
        path.write_bytes(content)
        os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))


def patch_stat(monkeypatch, get_overrides):
    """Patch `os.stat` to emulate another file system. `get_overrides(path, stat_result)` returns the new fields."""
    real_stat = os.stat

    def patched_stat(path, **options):
        stat_result = real_stat(path, **options)
        fields = {name: getattr(stat_result, name) for name in dir(stat_result) if name.startswith("st_")}
        return SimpleNamespace(**fields | get_overrides(str(path), stat_result))

    monkeypatch.setattr(os, "stat", patched_stat)


def write_numbered_images(directory, count):
    for seed in range(count):
        write_file(directory / f"{seed:04}.jpg", seed)
    return directory


def get_nonzero_counts(report):
    """Return the nonzero counts of `report`, so that an equality assertion also checks that all others are zero."""
    return {name: count for name, count in report.as_dict().items() if count}


def dump_database(database_path):
    """Return the rows of the image tables, without the inode and timestamp columns."""
    statements = [
        "SELECT id, path, width, height, size, hash, taken_at, vq_code, features FROM cbir_images ORDER BY id",
        "SELECT * FROM cbir_clusters ORDER BY image_id, rank",
        "SELECT * FROM cbir_centroids ORDER BY image_id",
        "SELECT * FROM cbir_thumbnails ORDER BY image_id",
        "SELECT path, kind, error FROM cbir_failures ORDER BY path",
    ]
    with closing(sqlite3.connect(database_path)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements]


def count_stored_images(database_path):
    """Return the number of images that another process has committed so far."""
    if not database_path.exists():
        return 0
    with closing(sqlite3.connect(database_path, timeout=60)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_schema WHERE name = 'cbir_images'").fetchall():
            return 0
        return connection.execute("SELECT count(*) FROM cbir_images").fetchone()[0]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within 120 seconds"
        time.sleep(0.01)


def start_ingest(*arguments, **options):
    command = [sys.executable, "-m", "sqlcbir", "ingest", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


class PhotoLibrary:
    """A temporary directory with the database photos.db and the image directory photos/."""

    def __init__(self, base_directory, connection):
        self.base_directory = base_directory
        self.photo_directory = base_directory / "photos"
        self.database_path = base_directory / "photos.db"
        self.connection = connection
        self.collection = sqlcbir.Collection(connection)
        self.executor = None

    def write_images(self, **seeds):
        """Write one file per keyword: `write_images(a=1)` writes the image with seed 1 to photos/a.jpg."""
        for name, seed in seeds.items():
            write_file(self.photo_directory / f"{name}.jpg", seed)

    def ingest(self, *paths, **options):
        options = {"workers": 1, "executor": self.executor, **options}
        return get_nonzero_counts(self.collection.ingest(*(paths or [self.photo_directory]), **options))

    def query(self, sql, params=()):
        return list(self.connection.execute(sql, params))

    def get_statuses(self):
        """Map image ids to their `file_status`, for the rows that have one."""
        return dict(self.query("SELECT id, file_status FROM cbir_images WHERE file_status IS NOT NULL"))

    def get_ids(self):
        """Map stored paths, without the prefix "photos/" and the suffix ".jpg", to image ids."""
        rows = self.query("SELECT path, id FROM cbir_images")
        return {path.removeprefix("photos/").removesuffix(".jpg"): image_id for path, image_id in rows}
