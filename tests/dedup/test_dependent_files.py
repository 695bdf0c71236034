"""Files whose information lies outside them: in a paired file, a catalogue, a subdirectory or an alternate stream."""

import ctypes
import os
import sqlite3
import struct
from contextlib import closing
from unittest.mock import Mock

import pytest

from sqlcbir.dedup.retention import alternate_streams, extended_attributes
from tests.support.copy_pair import JPEG, SMALL_JPEG
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

BLANK_FORK = (bytes(16) + b"This resource fork intentionally left blank").ljust(286)
LIGHTROOM_SQL = """
    CREATE TABLE AgLibraryRootFolder (id_local INTEGER PRIMARY KEY, absolutePath);
    CREATE TABLE AgLibraryFolder (id_local INTEGER PRIMARY KEY, rootFolder, pathFromRoot);
    CREATE TABLE AgLibraryFile (id_local INTEGER PRIMARY KEY, folder, baseName, extension);
    INSERT INTO AgLibraryRootFolder VALUES (1, 'D:/Pictures/{0}');
    INSERT INTO AgLibraryFolder VALUES (2, 1, '{1}');
    INSERT INTO AgLibraryFile VALUES (3, 2, 'Small', 'CR2');
"""
DIGIKAM_SQL = """
    CREATE TABLE Albums (id INTEGER PRIMARY KEY, relativePath);
    CREATE TABLE Images (id INTEGER PRIMARY KEY, album, name);
    INSERT INTO Albums VALUES (1, '{0}');
    INSERT INTO Images VALUES (2, 1, 'small.jpg'), (3, NULL, 'deleted.jpg');
"""


def write_catalogue(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


@pytest.mark.parametrize(
    ("name", "sql", "is_retained"),
    [
        ("My #1?.lrcat", LIGHTROOM_SQL.format("", "2019/web/"), True),
        ("a.lrcat", LIGHTROOM_SQL.format("web/", ""), True),
        ("a.lrcat", LIGHTROOM_SQL.format("", "print/"), False),
        ("digikam4.db", DIGIKAM_SQL.format("/web"), True),
        ("digikam4.db", DIGIKAM_SQL.format("/"), True),
        ("digikam4.db", DIGIKAM_SQL.format("/print"), False),
        ("a.cocatalogdb", "CREATE TABLE ZIMAGE AS SELECT 'small.jpg' AS ZIMAGEFILENAME", True),
        ("a.cocatalogdb", "CREATE TABLE ZIMAGE AS SELECT 'other.jpg' AS ZIMAGEFILENAME", False),
        ("../digikam4.db", DIGIKAM_SQL.format("/lib/web"), True),
        ("future.lrcat", "CREATE TABLE other (id)", True),
        ("other.db", DIGIKAM_SQL.format("/web"), False),
    ],
)
def test_catalogue_retains_the_files_that_it_may_list(pair, name, sql, is_retained):
    write_catalogue(f"lib/{name}", sql)
    ((_, member),) = pair.collection.duplicates()
    assert (not member.spare, os.path.basename(name) in member.reason) == (is_retained, is_retained)


def test_catalogue_with_uncommitted_changes_retains_every_file(pair):
    write_catalogue("lib/a.lrcat", LIGHTROOM_SQL.format("", "print/"))
    pair.save("lib/a.lrcat-wal", b"frames")
    assert pair.list_spares() == []


def test_catalogued_copy_is_the_keeper_of_an_identical_file(workspace):
    for directory in "downloads", "web":
        workspace.save(f"lib/{directory}/small.jpg", JPEG)
    workspace.ingest()
    write_catalogue("lib/digikam4.db", DIGIKAM_SQL.format("/web"))
    assert workspace.list_spares() == ["downloads/small.jpg"]


@pytest.mark.parametrize(
    ("path", "content", "is_retained"),
    [
        ("web/.picasa.ini", b"[Small.jpg]\r\nbackuphash=1\r\nstar=yes\r\n", True),
        ("web/.picasa.ini", b"[small.jpg]\r\nbackuphash=1\r\n[other.jpg]\r\nstar=yes\r\n", False),
        (".picasa.ini", b"[small.jpg]\nstar=yes\n", False),
        ("web/CaptureOne/Settings153/small.jpg.cos", b"adjustments", True),
        ("web/.comments/small.jpg.xml", b"caption", True),
        ("web/NKSC_PARAM/other.jpg.nksc", b"adjustments", False),
        ("other/small.jpg.xmp", b"rating", False),
    ],
)
def test_sidecar_with_another_stem_or_directory_stops_the_deletion(pair, path, content, is_retained):
    pair.collection.trash_spares()
    pair.save(f"lib/{path}", content)
    assert len(pair.collection.empty_trash().skipped) == is_retained


def test_sidecar_in_a_subdirectory_belongs_to_the_photo_beside_it(pair):
    pair.save("lib/web/2019/small.jpg", make_textured_image(2))
    pair.save("lib/web/2019/small.jpg.xmp", b"rating")
    assert pair.list_spares() == ["web/small.jpg"]


def test_raw_file_is_not_separated_from_its_jpeg(workspace):
    pytest.importorskip("rawpy", reason="needs the raw extra")
    raw_content = encode_to_bytes(make_textured_image(2), "JPEG")  # The retention rules identify RAW by name.
    for path in "lib/1.CR2", "lib/card/1.CR2", "lib/shoot/1.CR2":
        workspace.save(path, raw_content)
    for path in "lib/card/1.jpg", "lib/shoot/1.jpg":
        workspace.save(path, JPEG)
    workspace.ingest()
    assert workspace.list_spares() == ["1.CR2", "shoot/1.CR2", "shoot/1.jpg"]


def build_apple_double(finder_info=bytes(32), resource_fork=b""):
    header = b"\0\5\x16\7\0\2\0\0Mac OS X        " + struct.pack(">H6I", 2, 9, 50, 32, 2, 82, len(resource_fork))
    return header + finder_info + resource_fork


@pytest.mark.parametrize(
    ("content", "is_retained"),
    [
        (build_apple_double(), False),
        (build_apple_double(b"JPEG8BIM\1\0" + bytes(22)), False),
        (build_apple_double(resource_fork=BLANK_FORK), False),
        (build_apple_double(bytes(8) + b"\0\x0c" + bytes(22)), True),
        (build_apple_double(resource_fork=b"a caption"), True),
        (b"another format", True),
    ],
    ids=["blank", "type and creator", "empty fork", "colour label", "resource fork", "unknown"],
)
def test_apple_double_file_retains_a_copy_unless_it_is_blank(pair, content, is_retained):
    pair.save("lib/web/._small.jpg", content)
    assert (not pair.list_spares()) == is_retained


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animations_with_another_duration_of_the_first_frame_are_not_spare(workspace, suffix):
    first, second = (make_textured_image(seed, (96, 64)) for seed in (1, 2))
    for name, duration in ("short", 100), ("long", 3000):
        workspace.save(f"lib/{name}.{suffix}", first, save_all=True, append_images=[second], duration=[duration, 100])
    workspace.ingest()
    assert workspace.list_spares() == []


@pytest.fixture
def mock_streams(monkeypatch):
    """A function that makes Windows list the stream `names` for every file, and then fail with `error_code`."""

    def install(names, error_code):
        remaining_names = list(names)

        def find_next(_handle, data):
            if has_next := bool(remaining_names):
                data.name, data.size = remaining_names.pop(0), 1
            return has_next

        kernel32 = Mock()
        kernel32.FindNextStreamW.side_effect = find_next
        kernel32.FindFirstStreamW.side_effect = lambda _path, _level, data, _flags: (
            7 if find_next(None, data) else ctypes.c_void_p(-1).value
        )
        monkeypatch.setattr(ctypes, "WinDLL", Mock(return_value=kernel32), raising=False)
        monkeypatch.setattr(ctypes, "get_last_error", lambda: error_code, raising=False)
        monkeypatch.setattr(extended_attributes, "_IS_WINDOWS", True)
        alternate_streams._load_kernel32.cache_clear()
        return kernel32

    yield install
    alternate_streams._load_kernel32.cache_clear()


def test_alternate_streams_are_attributes_except_the_download_mark(mock_streams, tmp_path):
    attribute_sets = []
    for content in b"best", b"best", b"worst":
        (tmp_path / "a.jpg:tags").write_bytes(content)
        kernel32 = mock_streams(["::$DATA", ":Zone.Identifier:$DATA", ":tags:$DATA"], error_code=38)
        attribute_sets.append(extended_attributes.read_user_attributes(str(tmp_path / "a.jpg")))
        kernel32.FindClose.assert_called_once_with(7)
    assert [name for name, _ in attribute_sets[0]] == ["tags"]
    assert attribute_sets[0] == attribute_sets[1] != attribute_sets[2]


@pytest.mark.parametrize(("error_code", "expected"), [(87, ["web/small.jpg"]), (5, [])], ids=["FAT", "access denied"])
def test_file_is_retained_if_its_streams_exist_but_cannot_be_listed(pair, mock_streams, error_code, expected):
    mock_streams([], error_code)
    assert pair.list_spares() == expected


def test_restore_keeps_the_file_if_another_process_removes_its_name_in_the_trash(pair, monkeypatch):
    def link_and_remove_source(source, destination, **options):
        link(source, destination, **options)
        os.unlink(source)

    pair.collection.trash_spares()
    link = os.link
    monkeypatch.setattr(os, "link", link_and_remove_source)
    assert [os.path.getsize(file.path) for file in pair.collection.restore_files().files] == [len(SMALL_JPEG)]
