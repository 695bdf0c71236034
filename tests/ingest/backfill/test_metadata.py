import io
import json
import sqlite3
import struct
from contextlib import closing

import pytest
from PIL import ExifTags, Image

from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import find_matching_ids
from tests.support.encoded_images import encode_image
from tests.support.ingest_fixtures import make_block_image, write_file

PRIVATE_WORDS = b"quentina", b"zanzibar"


def build_xmp(*elements):
    return f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
        <rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:dc="http://purl.org/dc/elements/1.1/"
            xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
            xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">{"".join(elements)}</rdf:Description>
        </rdf:RDF></x:xmpmeta>""".encode()


def build_bag(name, *items):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{item}</rdf:li>' for item in items)}</rdf:Bag></{name}>"


def build_rating(rating):
    return build_xmp(f"<xmp:Rating>{rating}</xmp:Rating>")


def encode_photo(seed, xmp=None):
    """Return a JPEG from a Nikon at 43.4675 N 11.8825 E, by default with a person, a city and three keywords."""
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Nikon"
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (43, 28, 3), 3: "E", 4: (11, 52, 57)}
    xmp = xmp or build_xmp(
        "<xmp:Rating>2</xmp:Rating><photoshop:City>Zanzibar</photoshop:City>",
        build_bag("dc:subject", "heron", "Quentina", "Zanzibar"),
        build_bag("Iptc4xmpExt:PersonInImage", "Quentina"),
    )
    return encode_image(make_block_image(seed), "JPEG", exif=exif, xmp=xmp)


def find_matches(library, text):
    return find_matching_ids(Database(library.connection), text, include_private=True)


def find_words(path, *words):
    """Return those of `words` whose end occurs in the file. FTS5 omits the prefix that a term shares with another."""
    content = path.read_bytes().lower()
    return [word for word in words if word[2:] in content]


@pytest.fixture
def library(library):
    write_file(library.photo_directory / "a.jpg", encode_photo(1))
    library.write_images(b=2)
    return library


def test_new_database_stores_one_row_per_image_and_indexes_it(library):
    assert library.ingest() == {"added": 2}
    assert library.query("SELECT image_id, make, rating, round(latitude, 4), city FROM cbir_metadata") == [
        (1, "Nikon", 2, 43.4675, "Zanzibar"),
        (2, None, None, None, None),
    ]
    assert library.query("SELECT kind, keyword, is_private FROM cbir_keywords") == [
        ("keyword", "heron", 0),
        ("keyword", "Quentina", 1),
        ("keyword", "Zanzibar", 1),
        ("person", "Quentina", 1),
    ]
    assert library.query("SELECT rowid FROM cbir_metadata_fts('heron quentina')") == [(1,)]
    assert library.collection.info()["metadata"] == 2


def test_sidecar_changes_and_backfill_decode_no_pixels(library, faulty_decoder):
    library.ingest(metadata=False)
    library.executor, sidecar = None, library.photo_directory / "a.jpg.xmp"
    for marker in faulty_decoder.glob("*.pid"):
        marker.unlink()
    assert library.ingest(metadata=True) == {"unchanged": 2, "metadata_added": 2}
    for content, expected in [
        (build_rating(5), (5, None)),
        (build_xmp("<exif:DateTimeOriginal>2016-08-09T10:11:12</exif:DateTimeOriginal>"), (2, "2016-08-09 10:11:12")),
        (build_rating(4), (4, None)),
        (None, (2, None)),
    ]:
        write_file(sidecar, content) if content else sidecar.unlink()
        assert library.ingest()["unchanged"] == 2
        assert library.query("SELECT rating, taken_at FROM cbir_metadata, cbir_images ON id = image_id")[0] == expected
    assert not list(faulty_decoder.glob("*.pid"))
    assert not library.query("SELECT * FROM cbir_outdated WHERE extractor != 'places'")


def test_index_and_metadata_follow_rename_with_metadata_edit(library):
    library.ingest()
    (library.photo_directory / "b.jpg").rename(library.photo_directory / "otter.jpg")
    (library.photo_directory / "a.jpg").unlink()
    write_file(library.photo_directory / "c.jpg", encode_photo(1, build_xmp(build_bag("dc:subject", "egret"))))
    assert library.ingest()["moved"] == 2
    assert [find_matches(library, text) for text in ("otter", "b", "egret c", "heron")] == [[2], [], [1], []]


def test_add_reads_bytes_pil_images_and_sidecars_of_paths(library):
    write_file(library.photo_directory / "a.xmp", build_rating(5))
    content = encode_photo(1)
    library.collection.add(
        {"bytes": content, "pil": Image.open(io.BytesIO(content)), "path": library.photo_directory / "a.jpg"}
    )
    assert library.query("SELECT make, rating FROM cbir_metadata") == [("Nikon", 2), ("Nikon", 2), ("Nikon", 5)]


def test_linked_table_is_backfilled_and_follows_sidecars(library):
    library.query("CREATE TABLE items (id INTEGER PRIMARY KEY, photo)")
    library.query("INSERT INTO items (photo) VALUES (?), ('photos/b.jpg')", (encode_photo(1),))
    options = {"table": "items", "column": "photo"}
    library.ingest(metadata=False, **options)
    for rating in 3, 4:
        write_file(library.photo_directory / "b.xmp", build_rating(rating))
        library.ingest(metadata=True, **options)
        assert library.query("SELECT rating FROM cbir_metadata") == [(2,), (rating,)]


def test_place_names_are_filled_in_once_geocoder_is_installed(library, monkeypatch):
    pytest.importorskip("reverse_geocode", reason="needs the places extra")
    content = encode_photo(1, build_xmp(build_bag("dc:subject", "Arezzo", "heron")))
    with monkeypatch.context() as patch:
        for module_name in "metadata.places", "extractors.metadata":
            patch.setattr(f"sqlcbir.{module_name}.is_geocoder_installed", lambda: False)
        library.collection.add({"before": content})
    assert library.query("SELECT city FROM cbir_metadata") == [(None,)]
    library.collection.add({"after": content})
    library.collection.ingest()
    assert library.query("SELECT city, country FROM cbir_metadata") == [("Arezzo", "Italy")] * 2
    assert library.query("SELECT keyword FROM cbir_keywords WHERE is_private") == [("Arezzo",)] * 2
    assert find_matches(library, "italy") == [1, 2]


def test_no_metadata_erases_stored_rows_and_is_remembered(library):
    library.ingest()
    library.ingest(metadata=False)
    write_file(library.photo_directory / "c.jpg", encode_photo(3))
    library.ingest()
    library.collection.add({"d": encode_photo(4)})
    assert not find_words(library.database_path, *PRIVATE_WORDS, b"heron", b"nikon")
    assert find_matches(library, "c") == [3]


@pytest.mark.parametrize("method", ["remove", "prune", "external delete"])
def test_deleted_image_leaves_no_words_in_file(library, method):
    library.ingest()
    assert find_words(library.database_path, *PRIVATE_WORDS) == list(PRIVATE_WORDS)
    (library.photo_directory / "a.jpg").unlink()
    if method == "remove":
        library.collection.remove(id=1)
    elif method == "prune":
        library.ingest(prune=True)
    else:
        with closing(sqlite3.connect(library.database_path)) as connection, connection:
            connection.execute("PRAGMA secure_delete = OFF")
            connection.execute("DELETE FROM cbir_images WHERE id = 1")
        library.ingest()
    assert not find_words(library.database_path, *PRIVATE_WORDS, b"heron", b"nikon")


@pytest.mark.parametrize("keeps_location", [False, True])
def test_publish_erases_location_and_people_unless_kept(library, run_cli, keeps_location):
    takeout = {"photoTakenTime": {"timestamp": "1"}, "people": [{"name": "Ximenez"}]}
    write_file(library.photo_directory / "b.jpg.json", json.dumps(takeout).encode())
    library.ingest()
    library.query("ANALYZE")
    ((latitude,),) = library.query("SELECT latitude FROM cbir_metadata WHERE image_id = 1")
    copy_path = library.base_directory / "public.db"
    assert run_cli("publish", library.database_path, copy_path, *["--keep-location"] * keeps_location).exit_code == 0
    words = [*PRIVATE_WORDS, b"ximenez"]
    assert find_words(copy_path, b"heron", *words) == [b"heron", *words * keeps_location]
    assert (struct.pack(">d", latitude) in copy_path.read_bytes()) == keeps_location
    with closing(sqlite3.connect(copy_path)) as connection:
        assert connection.execute("SELECT rowid FROM cbir_metadata_fts('heron')").fetchall() == [(1,)]
        for (thumbnail,) in connection.execute("SELECT jpeg FROM cbir_thumbnails"):
            assert [name for name, _ in Image.open(io.BytesIO(thumbnail)).applist] == ["APP0"]
