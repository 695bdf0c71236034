"""The `sqlcbir ingest` command: its summary, errors, progress output and Windows path handling."""

import csv
import io
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from sqlcbir.__main__ import run_cli as run_entry_point
from sqlcbir.cli import options, progress
from sqlcbir.cli.database_uri import make_database_uri
from sqlcbir.cli.main import main
from sqlcbir.imaging.formats import has_video_decoder
from tests.support.ingest_fixtures import count_stored_images, write_file, write_numbered_images


@pytest.fixture
def run_ingest(tmp_path, monkeypatch):
    """A function that runs `sqlcbir ingest` in a directory whose photos/ contains three images."""
    monkeypatch.chdir(tmp_path)
    write_numbered_images(Path("photos"), 3)
    return lambda *arguments: CliRunner().invoke(main, ["ingest", *arguments], catch_exceptions=False)


def test_summary_counts_every_file(run_ingest):
    for name in ["bad\x1b[31m.jpg" if os.name == "posix" else "bad.jpg", "a.exr", "a.mov", "._a.jpg", "skip.png"]:
        write_file(Path("photos", name), b"something")
    result = run_ingest("photos.db", "photos", "--exclude", "*.png", "--workers", "1")

    assert result.exit_code == 0
    counts, *messages = result.stdout.splitlines()
    assert counts.startswith("3 added, 0 changed, 0 moved, 0 unchanged, 0 missing, 1 failed, 1 unsupported in ")
    assert messages == [
        "Failed: 1. The table cbir_failures says why.",
        "Excluded files and directories: 1.",
        "System files and directories skipped: 1.",
        "Unsupported OpenEXR: 1. Export it as JPEG or PNG.",
        "Videos skipped: 1. Add --video to store their frames"
        + ("." if has_video_decoder() else ", after: pip install 'sqlcbir[video]'"),
        "Not photos: .mov (1).",
    ]
    assert os.path.join("photos", "bad") in result.stderr
    assert "\x1b" not in result.stderr

    assert run_ingest("photos.db", "photos", "--exclude", "*.png", "--strict").exit_code == 1
    assert run_ingest("photos.db", "photos", "--exclude", "*.png", "--exclude", "bad*", "--strict").exit_code == 0


def test_json_and_csv_output_sends_messages_to_stderr(run_ingest):
    write_file(Path("photos/a.exr"), b"something")
    counts = json.loads(run_ingest("photos.db", "photos", "--json", "--no-thumbnails").stdout)
    assert (counts["added"], counts["unsupported"]) == (3, {"OpenEXR": 1})

    Path("photos/0000.jpg").unlink()
    result = run_ingest("photos.db", "photos", "--csv", "--no-thumbnails")
    [row] = csv.DictReader(io.StringIO(result.stdout))
    assert (row["unchanged"], row["missing"], row["unsupported"]) == ("2", "1", "1")
    assert "--prune" in result.stderr

    assert "Pruned: 1." in run_ingest("photos.db", "photos", "--prune", "--no-thumbnails").stdout
    assert count_stored_images(Path("photos.db")) == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["new.db", "photos", "nowhere"], "no directory or file nowhere"),
        (["photos", "photos"], "is a directory"),
        (["photos"], "Name the database file first"),
        (["new.jpg", "photos"], "looks like an image file name"),
        (["photos/0000.jpg", "photos/0001.jpg"], "not a database"),
        (["new.db", "photos", "--scheduler", "tcp://127.0.0.1:8786"], "sqlcbir[cluster]"),
    ],
)
def test_invalid_arguments_print_single_error_and_write_nothing(run_ingest, monkeypatch, arguments, expected_message):
    monkeypatch.setitem(sys.modules, "distributed", None)
    original_bytes = {path: path.read_bytes() for path in Path().rglob("*.*")}
    result = run_ingest(*arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert expected_message in result.stderr
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == original_bytes


def test_progress_reports_rate_and_remaining_time(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    with progress.open_progress_display() as update_progress:
        for clock[0], done_count in [(0, 0), (5, 100), (25, 1100)]:
            update_progress("Extracting", done_count, 4100)
    assert capsys.readouterr().err == "Extracting: 1,100 of 4,100, 50 a second, 0:01:00 left\n"


def test_windows_expands_path_arguments_but_not_exclude_globs(run_ingest, monkeypatch):
    write_file(Path("a.png"), 5)
    write_file(Path("photos/b.png"), 6)
    monkeypatch.setattr(options, "os", SimpleNamespace(name="nt", path=os.path))
    monkeypatch.setattr("click.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["sqlcbir", "ingest", "photos.db", "ph*s", "--exclude", "*.png"])
    monkeypatch.setattr("sqlcbir.__main__.gc", Mock())
    with pytest.raises(SystemExit, match="0"):
        run_entry_point()
    assert count_stored_images(Path("photos.db")) == 3


def test_unc_path_uri_has_no_host():
    file = SimpleNamespace(absolute=lambda: SimpleNamespace(as_uri=lambda: "file://nas/photos/a%20b.db"))
    assert make_database_uri(file, "mode=ro") == "file:////nas/photos/a%20b.db?mode=ro"
