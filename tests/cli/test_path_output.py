"""The --paths and -0 options."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import pytest

import sqlcbir
from tests.support.synthetic_images import make_shapes_image


def test_search_prints_paths_in_rank_order_that_open_from_the_working_directory(library, run_cli, monkeypatch):
    monkeypatch.chdir("photos")
    rows = run_cli("search", "../photos.db", "--id", 12, "--csv").stdout.splitlines()[1:]
    paths = run_cli("search", "../photos.db", "--id", 12, "--paths").stdout.splitlines()
    assert paths == [row.split(",")[1] for row in rows]
    assert paths[0] == "birch/1.png"


def test_images_without_a_file_are_skipped_and_counted(library, run_cli):
    with closing(apsw.Connection("photos.db")) as connection:
        sqlcbir.Collection(connection).add({"photos.db": make_shapes_image(7, (64, 64))})
    os.remove("photos/amber/3.png")
    result = run_cli("search", "photos.db", "--id", 1, "-k", 99, "-0")
    paths = result.stdout_bytes.split(b"\0")[:-1]
    assert len(paths) == 39
    assert all(path.startswith(b"photos/") and os.path.isfile(path) for path in paths)
    assert "opens from here: 2." in result.stderr


def test_file_with_other_content_at_a_stored_path_is_skipped(library, run_cli):
    shutil.copy("photos/birch/0.png", "photos/amber/0.png")
    same_size_file = Path("photos/amber/1.png")
    same_size_file.write_bytes(same_size_file.read_bytes()[::-1])
    os.utime("photos/amber/2.png", (1, 1))
    result = run_cli("list", "photos.db", "--limit", 3, "--paths")
    assert result.stdout == "photos/amber/2.png\n"
    assert "edited or replaced: 2." in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no line breaks in names")
def test_names_cannot_become_options_or_split_into_two_paths(library, run_cli):
    names = ["-rf.png", "a\nb.png"]
    for name in names:
        shutil.copy("photos/amber/0.png", name)
    run_cli("ingest", "photos.db", "--", *names)
    arguments = "search", "photos.db", "--id", 1, "--where", "id > 40"
    assert sorted(run_cli(*arguments, "-0", "--paths").stdout_bytes.split(b"\0")) == [b"", b"./-rf.png", b"a\nb.png"]
    result = run_cli(*arguments, "--paths")
    assert result.stdout == "./-rf.png\n"
    assert "line break: 1." in result.stderr


def test_paths_and_json_conflict(library, run_cli):
    result = run_cli("search", "photos.db", "--id", 1, "--json", "-0")
    assert (result.exit_code, result.stdout) == (2, "")
