"""`lookup --new` on cards whose photos are easy to overlook."""

import errno
import os
import shutil

import pytest

from tests.support.synthetic_images import encode_to_bytes, make_textured_image

STORED_JPEG, NEW_JPEG = (encode_to_bytes(make_textured_image(seed), "JPEG") for seed in (1, 2))


@pytest.fixture
def library(workspace):
    workspace.save("lib/a.jpg", STORED_JPEG)
    workspace.ingest()
    return workspace


def test_media_with_an_unknown_suffix_is_identified_by_its_content(library):
    contents = {
        "FILE0001.CHK": NEW_JPEG,
        "b.jpg_original": NEW_JPEG,
        "clip.OSV": b"\0\0\0\x18ftypisom" + bytes(99),
        "clip.ts": (b"G" + bytes(187)) * 5,
        "memo.opus": b"OggS" + bytes(99),
        "photo": NEW_JPEG,
    }
    for name, content in {**contents, "stored": STORED_JPEG, "index.ctg": bytes(999), "notes.txt": b"Go"}.items():
        library.save(f"card/{name}", content)
    os.mkfifo("card/pipe")
    os.link("photos.db", "card/database")
    assert library.collection.new_files("card") == [f"card/{name}" for name in contents]


def test_directory_whose_type_cannot_be_read_is_listed(library, monkeypatch):
    def stat_failing_card(path, **options):
        if str(path).endswith("DCIM/100"):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    library.save("card/DCIM/100/b.jpg", NEW_JPEG)
    stat = os.stat
    monkeypatch.setattr(os, "stat", stat_failing_card)
    assert library.collection.new_files("card") == ["card/DCIM/100"]


def test_link_in_a_recycle_bin_does_not_hide_its_target(library):
    library.save("card/DCIM/b.jpg", NEW_JPEG)
    os.makedirs("card/.Trash-1000/files")
    os.symlink("../../DCIM", "card/.Trash-1000/files/Link to DCIM")
    assert library.collection.new_files("card") == ["card/DCIM/b.jpg"]


@pytest.mark.parametrize("argument", ["card/.Trashes", "card/.Trashes/b.jpg"])
def test_argument_in_a_recycle_bin_is_checked_after_its_card(library, argument):
    library.save("card/.Trashes/b.jpg", NEW_JPEG)
    assert library.collection.new_files("card", argument) == ["card/.Trashes/b.jpg"]


def test_tagged_companion_of_a_stored_photo_is_listed(library):
    library.save("lib/a.MOV", b"its video")
    shutil.copytree("lib", "card")
    assert library.collection.new_files("card") == []
    library.save("card/._a.MOV", b"tags")
    assert "card/a.MOV" in library.collection.new_files("card")


@pytest.mark.parametrize("name", [".picasa.ini", "CaptureOne/Settings153/a.jpg.cos"])
def test_stored_photo_is_listed_with_the_catalogue_that_describes_it(library, name):
    library.save("card/a.jpg", STORED_JPEG)
    library.save(f"card/{name}", b"[a.jpg]\nstar=yes\n")
    assert library.collection.new_files("card") == ["card/a.jpg", f"card/{name}"]


def test_video_query_is_refused_with_a_remedy(library, run_cli):
    library.save("clip.mov", b"\0\0\0\x14ftypqt  " + bytes(99))
    result = run_cli("lookup", "photos.db", "clip.mov")
    assert result.exit_code
    assert "clip.mov is a video or a sound recording" in result.stderr
    assert "--new" in result.stderr
