"""Leaks that symbolic links make, and the paths that `audit --paths` may print beside links."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import pytest

import sqlcbir
from sqlcbir.audit.pipeline import AuditOptions, run_audit
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.store.database import Database
from tests.support.synthetic_images import make_textured_image


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    """A function that ingests set/, with a photo for each seed in `seeds` and a link for each target in `links`."""
    monkeypatch.chdir(tmp_path)

    def create(seeds, links, **options):
        for name in *seeds, *links:
            Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        for name, seed in seeds.items():
            make_textured_image(seed, (150, 100)).save(Path("set", name))
        for name, target in links.items():
            Path("set", name).symlink_to(tmp_path / "set" / target)
        sqlcbir.Collection(connection).ingest("set", workers=1, **options)
        return connection

    with closing(apsw.Connection("set.db")) as connection:
        yield create


@pytest.mark.parametrize(
    ("seeds", "links", "expected_leak", "is_printed"),
    [
        ({"train/cat/a.jpg": 1}, {"test/cat/a.jpg": "train/cat/a.jpg"}, "test/cat/a.jpg", True),
        ({"test/cat/a.jpg": 1}, {"train/cat/a.jpg": "test/cat/a.jpg"}, "test/cat/a.jpg", False),
        ({"train/cat/a.jpg": 1}, {"test/cat": "train/cat", "test/loop": "."}, "test/cat/a.jpg", False),
        (
            {"pool/1.jpg": 1, "pool/2.jpg": 2},
            {"train/cat/a.jpg": "pool/1.jpg", "test/cat/a.jpg": "pool/1.jpg", "test/cat/b.jpg": "pool/2.jpg"},
            "test/cat/a.jpg",
            True,
        ),
        (
            {"pool/1.jpg": 1, "pool/2.jpg": 1},
            {"train/cat/a.jpg": "pool/1.jpg", "test/cat/b.jpg": "pool/2.jpg"},
            "test/cat/b.jpg",
            True,
        ),
    ],
    ids=["to train", "to test", "to a directory", "to one file", "to copies"],
)
def test_link_makes_a_leak_and_only_a_link_to_a_file_is_printed(
    create_dataset, run_cli, seeds, links, expected_leak, is_printed
):
    create_dataset(seeds, links)
    findings = json.loads(run_cli("audit", "set.db", "--check=leak", "--json", "--report=audit.html").stdout)
    assert [finding["path"] for finding in findings] == [f"set/{expected_leak}"]
    assert run_cli("audit", "set.db", "--check=leak", "--paths").stdout.split() == [f"set/{expected_leak}"] * is_printed


def test_link_is_ignored_if_it_is_excluded_or_may_not_be_read(create_dataset):
    links = {"test/cat/a.jpg": "train/cat/a.jpg", "val/cat/a.jpg": "train/cat/a.jpg"}
    database = Database(create_dataset({"train/cat/a.jpg": 1}, links, exclude=["val"]))
    for options, expected_count in ({}, 1), ({"originals": False}, 0), ({"includes_links": False}, 0):
        assert len(run_audit(database, FeatureIndex(), AuditOptions("leak", **options))) == expected_count


def test_paths_omit_a_second_spelling_of_the_retained_file(create_dataset, run_cli):
    """Two hard links whose names differ in case stand in for one file on a case-insensitive file system."""
    connection = create_dataset({"a.jpg": 1}, {})
    if os.path.exists("set/A.jpg"):
        pytest.skip("needs a case-sensitive file system")
    os.link("set/a.jpg", "set/A.jpg")
    shutil.copy("set/a.jpg", "set/copy.jpg")
    sqlcbir.Collection(connection).ingest("set", workers=1)
    assert not {"set/a.jpg", "set/A.jpg"} & set(
        run_cli("audit", "set.db", "--check=duplicate", "--paths").stdout.split()
    )
