"""A small library with copies, for the tests of the review and the trash."""

import os
import sqlite3
from contextlib import closing

import sqlcbir
from tests.support.synthetic_images import make_textured_image


def make_library_photo(seed):
    """Return the original with the number `seed`. It is small, because most tests compare all five pairs."""
    return make_textured_image(seed, (300, 200))


def create_library(root_directory):
    """Ingest five photos in imgs/originals, each with a small copy in imgs/web. Return the database's path."""
    for directory, reduction_factor in ("originals", 1), ("web", 2):
        (root_directory / "imgs" / directory).mkdir(parents=True)
        for seed in range(5):
            make_library_photo(seed).reduce(reduction_factor).save(
                root_directory / f"imgs/{directory}/{seed}.jpg", quality=90
            )
    ingest_library(root_directory)
    return root_directory / "photos.db"


def ingest_library(root_directory):
    with closing(sqlite3.connect(root_directory / "photos.db")) as connection:
        sqlcbir.Collection(connection).ingest(root_directory / "imgs", workers=1, prune=True)
    backdate_database(root_directory)


def backdate_database(root_directory):
    """Move the database's mtime back by 10 seconds: the review cache skips recently modified databases."""
    mtime_ns = os.stat(root_directory / "photos.db").st_mtime_ns - 10**10
    os.utime(root_directory / "photos.db", ns=(mtime_ns, mtime_ns))


def list_files(root_directory, directory):
    return sorted(path.name for path in (root_directory / "imgs" / directory).iterdir())
