"""The review of duplicates, and its exported list."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from datasette_sqlcbir.review.cache import ReviewCache
from datasette_sqlcbir.views import duplicates
from tests.support.html_parsing import find_link_url, parse_image_paths
from tests.support.review_library import create_library, ingest_library, make_library_photo


@pytest.fixture
def database(tmp_path):
    return create_library(tmp_path)


@pytest.fixture
def site(open_site):
    return open_site(metadata={"plugins": {"sqlcbir": {"originals": True}}})


def get_exported_paths(site, response):
    url = find_link_url(response, "Export the paths")
    return [line.partition("/imgs/")[2] for line in site.get(url).text.splitlines()] if url else []


def test_page_and_export_match_cli(site, database, run_cli):
    page, result = site.get("duplicates"), run_cli("duplicates", database, "--spares")
    assert site.get(find_link_url(page, "Export")).text == result.stdout
    assert result.stderr.strip().removeprefix("Groups: 5. ") in page.text
    for group in json.loads(run_cli("duplicates", database, "--json").stdout):
        assert all(f"{member['size']:,} bytes" in page.text for member in group)


@pytest.mark.parametrize("is_slow", [False, True])
def test_export_contains_only_reviewed_files(site, tmp_path, monkeypatch, is_slow):
    if is_slow:  # Force every review through the progress page.
        monkeypatch.setattr(duplicates, "_SMALL_COLLECTION_SIZE", 0)
        monkeypatch.setattr(duplicates, "_SHORT_TIMEOUT_SECONDS", 0)
    page = site.get("duplicates")
    initial_paths = get_exported_paths(site, page)
    shutil.copy(tmp_path / "imgs/web/3.jpg", tmp_path / "imgs/new.jpg")
    ingest_library(tmp_path)
    assert get_exported_paths(site, page) == initial_paths


def test_export_reflects_file_changes_after_page_load(site, tmp_path):
    page = site.get("duplicates")
    os.remove(tmp_path / "imgs/originals/0.jpg")
    make_library_photo(8).save(tmp_path / "imgs/originals/1.jpg")
    (tmp_path / "imgs/web/2.jpg.xmp").write_text('<x:xmpmeta xmlns:x="adobe:ns:meta/">A caption</x:xmpmeta>')
    os.remove(tmp_path / "imgs/originals/4.jpg")
    assert get_exported_paths(site, page) == ["web/3.jpg"]


def test_filters_restrict_page_and_export(site, tmp_path):
    shutil.copy(tmp_path / "imgs/originals/2.jpg", tmp_path / "imgs/originals/2 copy.jpg")
    make_library_photo(3).crop((50, 25, 250, 175)).save(tmp_path / "imgs/crop.jpg")
    ingest_library(tmp_path)
    assert get_exported_paths(site, site.get("duplicates", folder="originals")) == ["originals/2 copy.jpg"]
    assert parse_image_paths(site.get("duplicates", kind="identical")) == ["originals/2.jpg", "originals/2 copy.jpg"]
    assert "crop.jpg" not in parse_image_paths(site.get("duplicates"))
    assert "crop.jpg" in parse_image_paths(site.get("duplicates", kind="edit"))
    assert "Expected one of identical" in site.get("duplicates", kind="all").text


def test_directory_filter_does_not_change_keeper(site, tmp_path):
    shutil.copytree(tmp_path / "imgs/originals", tmp_path / "imgs/second")
    ingest_library(tmp_path)
    paths_per_directory = [
        get_exported_paths(site, site.get("duplicates", folder=directory))
        for directory in ("originals", "second", "web")
    ]
    all_spares = get_exported_paths(site, site.get("duplicates"))
    assert len(all_spares) == 10
    assert sorted(path for paths in paths_per_directory for path in paths) == sorted(all_spares)


def test_deleting_spares_on_one_page_skips_no_group_on_next_page(site, tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "GROUPS_PER_PAGE", 2)
    next_url = find_link_url(site.get("duplicates"), 'rel="next"')
    for seed in 0, 1:
        os.remove(tmp_path / f"imgs/web/{seed}.jpg")
    ingest_library(tmp_path)
    assert parse_image_paths(site.get(next_url))[::2] == ["originals/2.jpg", "originals/3.jpg"]


def test_large_group_is_not_truncated_and_is_reordered_after_rename(site, tmp_path):
    for number in range(30):
        shutil.copy(tmp_path / "imgs/web/0.jpg", tmp_path / f"imgs/web/0 ({number}).jpg")
    ingest_library(tmp_path)
    comparison_page = site.get(find_link_url(site.get("duplicates"), "Compare these 32"))
    assert (len(parse_image_paths(comparison_page)), comparison_page.text.count("/large/")) == (32, 32)
    os.rename(tmp_path / "imgs/originals/0.jpg", tmp_path / "imgs/originals/10.jpg")
    ingest_library(tmp_path)
    assert [path for path in parse_image_paths(site.get("duplicates")) if "originals" in path][-1] == "originals/10.jpg"


def test_export_of_name_with_newline_requires_null_separator(site, tmp_path):
    newline_path = Path(shutil.copy(tmp_path / "imgs/web/0.jpg", tmp_path / "imgs/web/a\nb.jpg"))
    ingest_library(tmp_path)
    assert site.get("spares.txt").status_code == 400
    assert bytes(newline_path) in site.get("spares.txt", null=1).content.split(b"\0")


def test_slow_review_returns_progress_page_immediately(site, monkeypatch):
    may_finish, update = threading.Event(), ReviewCache.update

    def update_slowly(review, database, revision, progress):
        progress("Comparing files", 1200, 5000)
        may_finish.wait(60)
        return update(review, database, revision, progress)

    monkeypatch.setattr(ReviewCache, "update", update_slowly)
    assert "Comparing files: 1,200 of 5,000" in site.run(site.datasette.client.get("/-/cbir/photos/duplicates")).text
    assert len(parse_image_paths(site.get())) == 10
    may_finish.set()
    assert len(parse_image_paths(site.get("duplicates"))) == 10


def test_export_checks_each_spare_again(site, tmp_path):
    page = site.get("duplicates")
    assert "web/0.jpg" in get_exported_paths(site, page)
    (tmp_path / "imgs/favourite").symlink_to("web/0.jpg")
    assert "web/0.jpg" not in get_exported_paths(site, page)
