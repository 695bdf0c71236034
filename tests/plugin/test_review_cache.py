"""The cost of updating a review, and its agreement with a new one."""

import sqlite3
from contextlib import closing

import pytest

from datasette_sqlcbir.review.cache import ReviewCache, ReviewQuery
from sqlcbir.dedup import image_loader
from sqlcbir.dedup.image_loader import ImageLoader
from sqlcbir.ingest.report import ignore_progress
from sqlcbir.store.database import Database
from sqlcbir.store.trash import write_choices
from tests.support.review_library import create_library, ingest_library, make_library_photo


@pytest.fixture
def database_path(tmp_path):
    path = create_library(tmp_path)
    make_library_photo(1).crop((30, 20, 250, 190)).save(tmp_path / "imgs/crop.jpg", quality=90)
    ingest_library(tmp_path)
    return path


@pytest.fixture
def reader(database_path):
    """A read-only connection, as Datasette's."""
    with closing(sqlite3.connect(f"{database_path.as_uri()}?mode=ro", uri=True)) as connection:
        yield Database(connection)


def list_members(review, reader, revision=0):
    return [group.members for group in review.update(reader, revision, ignore_progress)]


@pytest.mark.parametrize(
    ("kind", "selected_path", "expected_paths"),
    [
        ("copy", None, {"imgs/originals/1.jpg", "imgs/web/1.jpg"}),
        ("edit", None, {"imgs/originals/1.jpg", "imgs/web/1.jpg", "imgs/crop.jpg"}),
        ("edit", "imgs/crop.jpg", {"imgs/originals/1.jpg", "imgs/web/1.jpg", "imgs/crop.jpg"}),
    ],
    ids=["copy", "edit", "edit with a filter"],
)
def test_choice_loads_only_its_group_and_equals_a_new_review(
    database_path, reader, monkeypatch, kind, selected_path, expected_paths
):
    ids = dict(reader.fetch_rows("SELECT path, id FROM cbir_images"))
    query = ReviewQuery(kind, selected_path and frozenset({ids[selected_path]}), None)
    review = ReviewCache(query, True, {})
    initial_groups = list_members(review, reader)
    with closing(sqlite3.connect(database_path)) as connection:
        write_choices(Database(connection), {ids["imgs/web/1.jpg"]: "keeper"})
    expected_groups = list_members(ReviewCache(query, True, {}), reader)
    loaded_paths, load_images = set(), ImageLoader.load_images

    def record_load(*arguments, **options):
        images = load_images(*arguments, **options)
        loaded_paths.update(image.path for image in images)
        return images

    monkeypatch.setattr(ImageLoader, "load_images", record_load)
    assert list_members(review, reader) == expected_groups != initial_groups
    assert loaded_paths == expected_paths


def test_new_revision_reads_no_compared_file_again(reader, monkeypatch):
    review = ReviewCache(ReviewQuery("edit", None, None), True, {})
    expected_groups = list_members(review, reader)
    monkeypatch.setattr(image_loader, "read_verified_content", None)
    monkeypatch.setattr(image_loader, "load_thumbnail", None)
    groups = list_members(review, reader, revision=1)
    assert groups == expected_groups
    # The trash need not repeat a comparison that this process made.
    assert [member.evidence.is_cached for group in groups for member in group if member.spare] == [False] * 5
