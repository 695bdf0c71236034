import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.filesystem.paths import escape_file_name, to_absolute_path, to_local_path
from tests.support.ingest_fixtures import encode_block_image, write_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and unrestricted file names")


def test_every_file_is_counted_in_report(library):
    library.write_images(a=1)
    write_file(library.photo_directory / "B.JPEG", 2)
    write_file(library.photo_directory / ".hidden/really a jpeg.png", 3)
    write_file(library.photo_directory / "really a jpeg.heic", 4)
    for name in ["._a.jpg", ".DS_Store", "@eaDir/a.jpg", ".Trashes/501/a.jpg", "$RECYCLE.BIN/a.jpg"]:
        write_file(library.photo_directory / name, 1)
    for name in ["a.EXR", "b.exr", "c.svg", "a.MOV", "b.mov", "README"]:
        write_file(library.photo_directory / name, b"something")
    assert library.ingest() == {
        "added": 4,
        "litter": 5,
        "unsupported": {"OpenEXR": 2, "SVG": 1},
        "not_photos": {".mov": 2, "no extension": 1},
    }


@posix_only
def test_overlapping_and_equivalent_paths_give_one_row_per_file(library, monkeypatch):
    write_file(library.photo_directory / "a.jpg", 1)
    write_file(library.photo_directory / "trip/b.jpg", 2)
    (library.base_directory / "alias").symlink_to("photos")
    monkeypatch.chdir(library.photo_directory)
    path_variants = [".", "trip/", "../photos/trip/..", "trip/b.jpg", library.base_directory / "alias"]
    assert library.ingest(*path_variants) == {"added": 2}
    for path_variant in path_variants:
        assert library.ingest(path_variant).keys() == {"unchanged"}
    assert library.get_ids().keys() == {"a", "trip/b"}


def test_database_may_be_nested_below_root(library, tmp_path):
    for seed, name in enumerate(["top.jpg", "home/beside.jpg", "home/photos/a.jpg", "other/b.jpg"]):
        write_file(tmp_path / name, seed)
    library.ingest(tmp_path)
    assert library.get_ids().keys() == {"../top", "beside", "a", "../other/b"}
    (tmp_path / "top.jpg").unlink()
    (tmp_path / "home/beside.jpg").unlink()
    assert library.ingest(tmp_path)["missing"] == 2


@posix_only
def test_symlinks_are_followed_once_and_cycles_terminate(library, tmp_path):
    library.write_images(a=1)
    write_file(tmp_path / "outside/b.jpg", 2)
    write_file(tmp_path / "blobs/0123abcd", 3)
    write_file(tmp_path / "never reached.jpg", 4)
    for link, target in {
        "again.jpg": "a.jpg",
        "here": ".",
        "up": tmp_path,
        "out": tmp_path / "outside",
        "out again": tmp_path / "outside",
        "b.jpg": tmp_path / "outside/b.jpg",
        "annexed.jpg": tmp_path / "blobs/0123abcd",
        "itself.jpg": "itself.jpg",
        "broken.jpg": "nowhere.jpg",
    }.items():
        (library.photo_directory / link).symlink_to(target)
    (tmp_path / "outside/back").symlink_to(library.photo_directory)

    assert library.ingest() == {"added": 4, "failed": 2}
    assert library.get_ids().keys() == {"a", "../outside/b", "b", "annexed"}
    assert library.ingest(prune=True) == {"unchanged": 4, "failed": 2}


@posix_only
def test_file_symlinks_are_stored_under_link_paths(library):
    names = {"train/cat/a": 1, "train/dog/b": 2, "test/cat/a": 1}
    for name, seed in names.items():
        (link := library.photo_directory / f"{name}.jpg").parent.mkdir(parents=True)
        link.symlink_to(write_file(library.base_directory / f"pool/{seed}.jpg", seed))
    library.ingest(library.photo_directory / "train", library.photo_directory / "test/cat/a.jpg")
    assert (ids := library.get_ids()).keys() == names.keys()
    write_file(library.base_directory / "pool/2.jpg", 3)
    assert library.ingest(library.photo_directory, library.base_directory / "pool", prune=True) == {
        "added": 2,
        "changed": 1,
        "unchanged": 2,
    }
    (library.base_directory / "pool").rename(library.base_directory / "unplugged")
    assert library.ingest(prune=True) == {"failed": 3, "offline": 3}
    assert library.get_ids().items() >= ids.items()


def test_photo_library_previews_are_ignored(library):
    originals = [
        "P.photoslibrary/originals/0/a",
        "I.photolibrary/Masters/b",
        "L.lrlibrary/4f/originals/c",
        "resources/d",
    ]
    previews = ["P.photoslibrary/resources/derivatives/a", "I.photolibrary/Thumbnails/b", "L.lrlibrary/4f/previews/c"]
    library.write_images(**dict.fromkeys([*originals, *previews, "Catalog Previews.lrdata/0/e"], 1))
    assert library.ingest() == {"added": 4, "litter": 4}
    assert library.get_ids().keys() == set(originals)


@posix_only
def test_fifo_is_reported_as_failure_without_read(library):
    os.mkfifo(library.photo_directory / "pipe.jpg")
    assert library.ingest() == {"failed": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject some of these names")
def test_arbitrary_file_names_round_trip_through_stored_text(library):
    names = ["写真 🙂", 'it\'s "100%" [red]*?', "back\\slash", "line\nbreak", "\x1b[31m", "-", "caf%E9", "e\u0301", "é"]
    non_utf8_names = [b"caf\xe9", b"caf\xe8", "caf\ufffdE9".encode(), b"\xff/\xfe", b"\xed\xa0\x80"]
    files = [library.photo_directory / f"{name}.jpg" for name in names + [os.fsdecode(name) for name in non_utf8_names]]
    for seed, file in enumerate(files):
        write_file(file, seed)

    assert library.ingest(executor=None) == {"added": len(files)}
    assert library.ingest(prune=True) == {"unchanged": len(files)}

    paths = [path for (path,) in library.query("SELECT path FROM cbir_images WHERE typeof(path) = 'text'")]
    assert {Path(to_local_path(path, library.base_directory)).resolve() for path in paths} == set(files)
    assert {f"photos/{name}.jpg" for name in names} < set(paths)
    json.dumps(paths, ensure_ascii=False).encode()


@posix_only
@given(
    st.lists(st.sampled_from([b"a", b"E9", b"EF", b"\xe9", b"\xef", b"\xbf", b"\xbd", "\ufffdé".encode()]), min_size=1)
)
def test_stored_name_encoding_is_reversible(parts):
    name = os.fsdecode(b"".join(parts))
    assert to_absolute_path(escape_file_name(name).encode().decode(), "/base") == f"/base/{name}"


@posix_only
def test_database_files_are_never_opened_through_links(library):
    """Closing any handle on the file would release this process's POSIX lock, and let another process write."""
    library.connection.pragma("journal_mode", "wal")
    library.write_images(a=1)
    library.ingest()
    os.link(library.database_path, library.photo_directory / "hard.jpg")
    os.link(f"{library.database_path}-shm", library.photo_directory / "hard shm.jpg")
    for suffix in ["", "-wal", "-shm"]:
        (library.photo_directory / f"soft{suffix}.jpg").symlink_to(f"{library.database_path}{suffix}")
    write_file(library.photo_directory / "b.jpg", encode_block_image(2))

    library.connection.execute("BEGIN IMMEDIATE")
    report = library.ingest(library.base_directory)
    writer_script = (
        f"import sqlite3; sqlite3.connect({str(library.database_path)!r}, timeout=0).execute('BEGIN IMMEDIATE')"
    )
    assert "locked" in subprocess.run([sys.executable, "-c", writer_script], capture_output=True, text=True).stderr
    assert (report["added"], report["not_photos"]["this database"], report.get("failed")) == (1, 5, None)
