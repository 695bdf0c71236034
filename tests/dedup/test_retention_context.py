"""Retention rules that depend on a file's location and dependants, and on filters and choices."""

import json
import os
import shutil
from itertools import combinations
from pathlib import Path

import pytest

from sqlcbir.store.database import Database
from sqlcbir.store.trash import write_choices
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

JPEG = encode_to_bytes(make_textured_image(1), "JPEG", quality=92)
SMALL_JPEG = encode_to_bytes(make_textured_image(1).reduce(2), "JPEG", quality=92)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except AttributeError, OSError:
        pytest.skip("needs extended attributes")


def get_image_id(home, path):
    return home.connection.execute("SELECT id FROM cbir_images WHERE path = ?", (path,)).get


def get_reason(home, path):
    return next(member.reason for group in home.collection.duplicates() for member in group if member.path == path)


def encode_takeout(**fields):
    return json.dumps({"photoTakenTime": {"timestamp": "1500000000"}, **fields}).encode()


@pytest.mark.parametrize(
    "companion_name",
    [
        "IMG_1.MOV",
        "IMG_1.AAE",
        "IMG_O1.AAE",
        "img_1.txt",
        "IMG_1.jpg.pp3",
        "IMG_1_01.jpg.xmp",
        "IMG_1.CR2",
        "IMG_1.never-heard-of",
        "IMG_1.jpg.supplemental-metadata.json",
        "IMG_1",
    ],
)
def test_companion_retains_a_copy_until_the_keeper_has_an_equal_one(workspace, companion_name):
    workspace.save("lib/a/IMG_1.jpg", JPEG)
    workspace.save("lib/b/IMG_1.jpg", SMALL_JPEG)
    workspace.ingest()
    assert workspace.list_spares() == ["b/IMG_1.jpg"]
    workspace.save(f"lib/b/{companion_name}", b"first")
    assert companion_name in get_reason(workspace, "lib/b/IMG_1.jpg")
    workspace.save(f"lib/a/{companion_name}", b"other")
    assert workspace.list_spares() == []
    workspace.save(f"lib/a/{companion_name}", b"first")
    assert workspace.list_spares() == ["b/IMG_1.jpg"]


@pytest.mark.parametrize("other_name", ["small.png", "small2.txt", "smal.txt", "small (1).txt"])
def test_still_image_or_other_stem_is_not_a_companion(workspace, other_name):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/small.jpg", SMALL_JPEG)
    workspace.save(f"lib/{other_name}", encode_to_bytes(make_textured_image(2), "PNG"))
    workspace.ingest()
    assert workspace.list_spares() == ["small.jpg"]


@pytest.mark.parametrize(
    ("sidecar_name", "expected"), [("a.xmp", ["a.jpg"]), ("a.png.xmp", ["a.jpg"]), ("a.jpg.xmp", [])]
)
def test_sidecar_with_a_full_name_belongs_to_that_file_only(workspace, sidecar_name, expected):
    workspace.save("lib/a.png", make_textured_image(1))
    workspace.save("lib/a.jpg", SMALL_JPEG)
    workspace.save(f"lib/{sidecar_name}", b"<rating/>")
    workspace.ingest()
    assert workspace.list_spares() == expected


def test_takeout_sidecars_may_differ_only_in_album_fields(workspace):
    long_name = "x" * 60
    workspace.save(f"lib/a/{long_name}.jpg", JPEG)
    workspace.save(f"lib/b/{long_name}.jpg", SMALL_JPEG)
    workspace.save(f"lib/a/{long_name[:46]}.json", encode_takeout(url="a", imageViews="1"))
    workspace.save(f"lib/b/{long_name[:46]}.json", encode_takeout(url="bb", imageViews="20"))
    workspace.ingest()
    assert len(workspace.list_spares()) == 1
    workspace.save(f"lib/b/{long_name[:46]}.json", encode_takeout(sharedAlbumComments=["the last photo of her"]))
    assert workspace.list_spares() == []


def test_database_with_the_stem_of_a_photo_is_not_opened(workspace, monkeypatch):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/a.db", bytes(os.path.getsize("photos.db")))
    workspace.save("photos.jpg", SMALL_JPEG)
    workspace.collection.ingest("lib", "photos.jpg")
    shutil.copy("photos.db", "lib/a.db")
    assert workspace.list_spares() == []


def test_user_attribute_retains_a_copy_and_a_system_attribute_does_not(workspace):
    keeper, copy = workspace.save("lib/a.jpg", JPEG), workspace.save("lib/small.jpg", SMALL_JPEG)
    workspace.ingest()
    set_attribute(copy, "user.com.dropbox.attrs", b"1")
    assert workspace.list_spares() == ["small.jpg"]
    set_attribute(copy, "user.xdg.tags", b"best")
    set_attribute(keeper, "user.xdg.tags", b"other")
    assert "user.xdg.tags" in get_reason(workspace, "lib/small.jpg")
    set_attribute(keeper, "user.xdg.tags", b"best")
    assert workspace.list_spares() == ["small.jpg"]


@pytest.mark.parametrize(
    ("attribute", "expected"), [(b"com.apple.quarantine", ["b.jpg"]), (b"com.apple.metadata:_kMDItemUserTags", [])]
)
def test_apple_double_file_retains_a_copy_only_for_user_attributes(workspace, attribute, expected):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/b.jpg", SMALL_JPEG)
    entry = bytes(10) + bytes([len(attribute) + 1]) + attribute + b"\0"
    workspace.save("lib/._b.jpg", b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(60) + b"ATTR" + bytes(32) + entry)
    workspace.ingest()
    assert workspace.list_spares() == expected


@pytest.mark.parametrize(
    ("directory", "is_bundle"),
    [
        ("Letter.rtfd", True),
        ("Game.unheardof/art", True),
        ("page_files", True),
        ("page-Dateien/img", True),
        ("other_files", False),
        ("St.Ives", False),
        ("2019.07", False),
        ("photos.old", False),
        ("Android/media/com.whatsapp/WhatsApp/Media", False),
        ("org.telegram.messenger", False),
        ("jp.naver.line.android", False),
        ("com.example.app", True),
        ("com.whatsapp/Letter.rtfd", True),
        ("comic.unheardof", True),
    ],
)
def test_file_in_a_bundle_is_retained(workspace, directory, is_bundle):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save(f"lib/{directory}/a.jpg", SMALL_JPEG)
    workspace.save("lib/page.html", b"<img>")
    workspace.ingest()
    assert bool(workspace.list_spares()) != is_bundle


def add_link(home):
    os.mkdir("album")
    os.symlink("../lib/b/x.jpg", "album/favourite.jpg")
    home.collection.ingest("lib", "album")


def add_foreign_key(definition, column):
    def add(home):
        home.connection.execute(f'CREATE TABLE "my notes" ({definition})')
        home.connection.execute(f"""INSERT INTO "my notes" SELECT {column} FROM cbir_images WHERE path GLOB '*/b/*'""")

    return add


DEPENDANTS = {
    "companion": lambda home: home.save("lib/b/x.mov", b"video"),
    "attribute": lambda home: set_attribute("lib/b/x.jpg", "user.xdg.tags", b"best"),
    "ingested link": add_link,
    "later link": lambda home: os.symlink("b/x.jpg", "lib/favourite"),
    "foreign key to id": add_foreign_key("image REFERENCES cbir_images (id) ON DELETE CASCADE", "id"),
    "implicit foreign key": add_foreign_key("image TEXT REFERENCES CBIR_IMAGES", "id"),
    "foreign key to path": add_foreign_key("image REFERENCES cbir_images (path)", "path"),
    "foreign key to thumbnails": add_foreign_key("image REFERENCES cbir_thumbnails", "id"),
    "choice": lambda home: write_choices(Database(home.connection), {get_image_id(home, "lib/b/x.jpg"): "keep"}),
}


@pytest.mark.parametrize("dependant", DEPENDANTS)
def test_identical_file_with_a_dependant_is_the_keeper(workspace, dependant):
    workspace.save("lib/a/x.jpg", JPEG)
    workspace.save("lib/b/x.jpg", JPEG)
    workspace.ingest()
    assert workspace.list_spares() == ["b/x.jpg"]
    DEPENDANTS[dependant](workspace)
    assert workspace.list_spares() == ["a/x.jpg"]
    assert workspace.list_spares(prefer="a/*") == []


@pytest.mark.parametrize("directory", ["backup/daily.0", "weekly.1", "PhotoBackups", "Time Machine", "photos.bak"])
def test_backup_never_outranks_the_library(workspace, directory):
    os.link(workspace.save(f"lib/{directory}/a.jpg", JPEG), "second name.jpg")
    workspace.save("lib/Pictures/a (2).jpg", JPEG)
    workspace.save(f"lib/{directory}/b.jpg", make_textured_image(2))
    workspace.save("lib/Pictures/b.jpg", make_textured_image(2).reduce(2))
    workspace.ingest()
    assert workspace.list_spares() == [f"{directory}/a.jpg"]


def test_copy_on_another_file_system_is_spare_only_with_among(workspace, other_file_system):
    workspace.save(other_file_system / "a.jpg", JPEG)
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/b.jpg", JPEG)
    workspace.collection.ingest("lib", other_file_system)
    assert workspace.list_spares() == workspace.list_spares(where="1") == ["b.jpg"]
    assert workspace.list_spares(prefer=str(other_file_system)) == ["b.jpg"]
    assert workspace.list_spares(among="path NOT GLOB 'lib/*'") == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("kind", ["identical", "copy", "edit"])
def test_where_selects_from_the_unfiltered_spares(workspace, kind):
    for directory in "abc":
        workspace.save(f"lib/{directory}/full.jpg", JPEG)
        workspace.save(f"lib/{directory}/small.jpg", SMALL_JPEG)
    workspace.ingest()
    all_spares = workspace.list_spares(kind=kind)
    assert len(all_spares) == (4 if kind == "identical" else 5)
    for directories in [*"abc", *map("".join, combinations("abc", 2))]:
        expected = [path for path in all_spares if path[0] in directories]
        assert workspace.list_spares(kind=kind, where=f"path GLOB 'lib/[{directories}]/*'") == expected


def test_stored_choices_select_the_keeper_and_retain_files(workspace):
    for name in "abc":
        workspace.save(f"lib/{name}.jpg", JPEG)
    workspace.ingest()
    database = Database(workspace.connection)
    write_choices(database, {3: "keeper", 2: "keep", 99: "keep"})
    assert workspace.list_groups(prefer="a.jpg") == [
        [("c.jpg", "keeper", False), ("a.jpg", "identical", True), ("b.jpg", "identical", False)]
    ]
    assert get_reason(workspace, "lib/c.jpg") == "Keeper: you chose it."
    write_choices(database, {2: None, 3: None})
    assert workspace.list_spares() == ["b.jpg", "c.jpg"]


def test_every_reported_case_keeps_its_second_file(workspace, dataset_directory):
    pytest.importorskip("pillow_heif", reason="needs the heic extra")
    cases = [path for path in sorted((dataset_directory / "reported/retention").iterdir()) if path.is_dir()]
    wrong_spares = []
    for case in cases:
        shutil.copytree(case, f"lib/{case.name}")
        workspace.collection.ingest(f"lib/{case.name}")
        spares = [Path(path) for path in workspace.list_spares()]
        is_symmetric = case.name in ("gps-hemisphere", "time-lapse", "retouch", "rotation-tag", "rotation-pixels")
        expected_stems = () if is_symmetric else ("photo", "photo-1600")
        wrong_spares += [path for path in spares if path.stem not in expected_stems or len(path.parts) > 2]
        workspace.collection.remove(f"lib/{case.name}")
    assert (wrong_spares, len(cases) >= 30) == ([], True)
