"""Writes `tests/data/format-3.db`, with rows in every table and with recorded results. It needs the extra `video`.

python -m tests.support.build_format_3

Do not run it after the format's release: the file is the evidence that later releases read what that one wrote.
"""

import json
import shutil
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from sqlcbir.store.database import Database
from sqlcbir.store.schema import ensure_collection
from sqlcbir.store.trash import write_choices
from tests.support.frozen_databases import DATA_DIRECTORY
from tests.support.video_clips import FRAME_RATE, write_clip

DATABASE_NAME = "format-3.db"
_SIDECAR_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
    xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
    xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" xmlns:iptc="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
    tiff:Make="Acme" tiff:Model="One" xmp:Rating="{}" exif:DateTimeOriginal="2021-06-0{}T12:00:00+02:00"
    exif:GPSLatitude="{}" exif:GPSLongitude="{}" photoshop:City="{}" photoshop:State="-" photoshop:Country="-">
<dc:title><rdf:Alt><rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt></dc:title>
<dc:subject><rdf:Bag><rdf:li>{}</rdf:li></rdf:Bag></dc:subject>
<iptc:PersonInImage><rdf:Bag><rdf:li>{}</rdf:li></rdf:Bag></iptc:PersonInImage>
</rdf:Description></rdf:RDF></x:xmpmeta>"""
_SIDECAR_VALUES = {
    "ember": (5, 1, "48,51.4N", "2,21.1E", "Paris", "Café terrace", "evening", "Ann Lee"),
    "winter": (3, 2, "35,41.4N", "139,41.5E", "Tokyo", "東京の冬", "snow", "Bob Roy"),
}
# A path as `id` stands for the id of that image.
_CALLS = [
    ("search", {"id": "images/sunset.jpg"}),
    ("search", {"key": "J-1", "weights": "mine=2,texture=1"}),
    ("search", {"id": "images/sunset.jpg", "method": "centroid"}),
    ("search", {"id": "images/sunset.jpg", "group_by": "make"}),
    ("search", {"id": "images/sorbet.jpg", "where": "duration > 1"}),
    ("search", {"key": "J-1", "k": 3}),
    ("list_images", {}),
    ("list_images", {"sort": "sharpness", "where": "brightness > 0.4"}),
    ("list_images", {"where": "rating > 3"}),
    ("list_images", {"near": "35.7,139.7,5"}),
    *(("list_images", {"match": words}) for words in ("CAFE evening", "東京", "ann paris", "edited", "clip")),
    ("lookup", {"key": "J-1", "originals": False}),
    ("lookup", {"image": "images/rose.jpg", "originals": False}),
    ("list_trash", {}),
]
_RECORDED_FIELDS = (
    *("id", "path", "score", "kind", "video", "seconds", "duration", "taken_at", "file_status", "metadata"),
    *("table", "key", "title", "trash_path", "keeper_id", "keeper_path", "trashed_at"),
)


def open_image(stem, size):
    with Image.open(f"images/{stem}.jpg") as image:
        return image.resize(size)


def write_library():
    """Add files of every kind to `images` in the working directory."""
    for stem, values in _SIDECAR_VALUES.items():
        Path(f"images/{stem}.jpg.xmp").write_text(_SIDECAR_TEMPLATE.format(*values), encoding="utf-8")
    strip = Image.new("RGB", (320, 1200), "white")
    strip.paste(open_image("rose", (320, 240)), (0, 600))
    strip.save("images/long.png")
    frames = [np.asarray(open_image(stem, (160, 120))) for stem in ("sorbet", "sunrise")]
    write_clip(Path("images/clip.mp4"), [frame for frame in frames for _ in range(4 * FRAME_RATE)])
    shutil.copy("images/jade.jpg", "images/jade copy.jpg")
    for index, stem in enumerate(["draft", "gone", "removed"]):
        open_image("ember", (48, 36 + index)).convert("L").rotate(70 * index).save(f"images/{stem}.png")
    Path("images/damaged.jpg").write_bytes(b"\xff\xd8\xff")
    Path("images/link.jpg").symlink_to("winter.jpg")


def fill_database(connection):
    collection = sqlcbir.Collection(connection)
    ensure_collection(Database(connection))
    # Only a chunk before the last is packed, so the ids span two.
    connection.execute("INSERT INTO sqlite_sequence VALUES ('cbir_images', 4085)")
    collection.ingest("images", video=True)
    Path("images/gone.png").unlink()
    collection.remove("images/removed.png")
    Path("images/removed.png").unlink()
    collection.ingest(exclude="draft*")

    connection.execute("CREATE TABLE objects (code TEXT PRIMARY KEY, name TEXT, photo BLOB)")
    open_image("jade", (240, 180)).crop((20, 20, 220, 160)).save("object.jpg")
    connection.execute("INSERT INTO objects VALUES ('J-1', 'Jade', ?)", (Path("object.jpg").read_bytes(),))
    collection.ingest(table="objects", column="photo", title="name")

    ids_by_path = dict(connection.execute("SELECT path, id FROM cbir_images"))
    collection.set_vectors("mine", ids_by_path.values(), np.random.default_rng(0).normal(size=(len(ids_by_path), 6)))
    write_choices(Database(connection), {ids_by_path["images/sunset-turned.jpg"]: "keeper"})
    collection.trash_spares(kind="identical")
    collection.duplicates()
    # These leave rows in the queues `cbir_unindexed` and `cbir_outdated`.
    rose_id = ids_by_path["images/rose.jpg"]
    connection.execute("UPDATE cbir_metadata SET caption = 'Edited in SQL' WHERE image_id = ?", (rose_id,))
    connection.execute("INSERT INTO cbir_outdated VALUES (?, 'headers')", (rose_id,))


def record_results(connection):
    collection = sqlcbir.Collection(connection)
    connection.execute("CREATE TABLE recorded (call TEXT, options TEXT, result TEXT)")
    ids_by_path = dict(connection.execute("SELECT path, id FROM cbir_images"))
    for method_name, template in _CALLS:
        options = {name: ids_by_path[value] if name == "id" else value for name, value in template.items()}
        items = [
            {name: getattr(item, name) for name in _RECORDED_FIELDS if getattr(item, name, None) is not None}
            for item in getattr(collection, method_name)(**options)
        ]
        if not items:
            raise ValueError(f"{method_name} returns nothing for {options}.")
        connection.execute("INSERT INTO recorded VALUES (?, ?, ?)", (method_name, *map(json.dumps, (options, items))))


def main():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        shutil.copytree(DATA_DIRECTORY / "images", "images")
        write_library()
        with closing(apsw.Connection(DATABASE_NAME)) as connection:
            fill_database(connection)
            # The tests have only the committed files.
            shutil.rmtree("images")
            shutil.copytree(DATA_DIRECTORY / "images", "images")
            record_results(connection)
            connection.execute("PRAGMA page_size = 1024; VACUUM")
        if Path(directory).name.encode() in Path(DATABASE_NAME).read_bytes():
            raise ValueError(f"{DATABASE_NAME} contains the path {directory}.")
        shutil.copy(DATABASE_NAME, DATA_DIRECTORY)


if __name__ == "__main__":
    main()
