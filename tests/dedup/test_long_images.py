import shutil
from functools import cache

import apsw
import numpy as np
import pytest
from PIL import Image

import sqlcbir
from benchmarks.support import hard_negatives
from benchmarks.support.hard_augmentations import encode_as_jpeg
from sqlcbir.descriptors.keypoints import tiles
from sqlcbir.extractors.registry import LONG_IMAGE_CONDITION
from sqlcbir.matching.keypoints import inverted_index
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

draw_text_page = cache(hard_negatives.draw_text_page)


def make_scrolling_screenshot(height, photo_seeds_by_top, text_seed=0):
    """Return a page of text, 540 pixels wide, with a photo of 480 × 320 at each key of `photo_seeds_by_top`."""
    page = Image.new("RGB", (540, height), "white")
    for top in range(0, height, 877):
        page.paste(draw_text_page(text_seed + top), (-40, top))
    for top, seed in photo_seeds_by_top.items():
        page.paste(make_textured_image(seed).resize((480, 320)), (30, top))
    return page


def make_panorama(section_count):
    """Return an image of `section_count` textured sections of 600 × 400, side by side."""
    return Image.fromarray(np.hstack([make_textured_image(200 + seed) for seed in range(section_count)]))


def create_collection(images, **options):
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add({name: encode_as_jpeg(image, 90) for name, image in images.items()}, **options)
    return collection


def summarize_regions(matches):
    return [(match.path, match.kind, match.region) for match in matches]


@pytest.mark.parametrize(("height", "top"), [(1700, 1300), (6000, 2540), (34_000, 20_000)])
def test_photo_is_found_in_stored_screenshot_without_its_file(height, top):
    collection = create_collection({"scroll": make_scrolling_screenshot(height, {top: 1})})
    matches = collection.lookup(make_textured_image(1))
    assert summarize_regions(matches) == [("scroll", "edit", pytest.approx((30, top, 480, 320), abs=6))]
    assert collection.lookup(make_textured_image(2)) == []


def test_crop_is_found_in_stored_panorama_with_exif_orientation():
    panorama, exif = make_panorama(8), Image.Exif()
    exif[0x0112] = 6
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add({"panorama": encode_to_bytes(panorama.rotate(90, expand=True), "JPEG", quality=90, exif=exif)})
    matches = collection.lookup(panorama.crop((2250, 60, 2650, 360)))
    assert summarize_regions(matches) == [("panorama", "edit", pytest.approx((2250, 60, 400, 300), abs=6))]


def test_long_query_names_each_stored_photo_in_it():
    collection = create_collection({str(seed): make_textured_image(seed) for seed in range(5)})
    seeds_by_top = {100: 0, 3080: 1, 8600: 2}
    matches = collection.lookup(encode_as_jpeg(make_scrolling_screenshot(9000, seeds_by_top)))
    assert {match.path: match.query_region for match in matches} == {
        str(seed): pytest.approx((30, top, 480, 320), abs=6) for top, seed in seeds_by_top.items()
    }


def test_long_images_match_their_copies_and_crops_but_not_other_text():
    page = make_scrolling_screenshot(6000, {1000: 1})
    collection = create_collection({"scroll": page})
    assert [match.kind for match in collection.lookup(page)] == ["copy"]
    assert [match.kind for match in collection.lookup(page.crop((0, 700, 540, 4500)))] == ["edit"]
    assert not collection.lookup(make_scrolling_screenshot(6000, {1000: 2}, text_seed=3)).has_photo


def test_filter_excludes_tiles_and_duplicates_groups_photo_with_screenshot():
    collection = create_collection({"photo": make_textured_image(1), "scroll": make_scrolling_screenshot(5000, {9: 1})})
    assert [match.path for match in collection.lookup(id=1)] == ["scroll"]
    assert [match.path for match in collection.lookup(id=2)] == ["photo"]
    assert collection.lookup(id=1, where="path != 'scroll'") == []
    assert [[member.path for member in group] for group in collection.duplicates(kind="edit")] == [["photo", "scroll"]]


def test_tiles_beyond_one_index_table_are_found(monkeypatch):
    monkeypatch.setattr(inverted_index, "MAX_TABLE_ROWS", 4)
    collection = create_collection({str(seed): make_scrolling_screenshot(3200, {2800: seed}) for seed in range(2)})
    assert [match.path for match in collection.lookup(make_textured_image(1))] == ["1"]


def test_without_thumbnails_no_strip_is_stored_and_the_file_is_compared(tmp_path):
    make_scrolling_screenshot(5000, {2000: 1}).save(tmp_path / "scroll.png")
    collection = sqlcbir.Collection(apsw.Connection(str(tmp_path / "photos.db")))
    collection.ingest(tmp_path / "scroll.png", thumbnails=False, workers=1)
    assert (collection.info()["strips"], collection.info()["tiles"]) == (0, 1)
    assert [match.kind for match in collection.lookup(make_textured_image(1))] == ["edit"]


def test_ingest_backfills_only_long_images_and_until_then_they_are_unchecked(tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    make_scrolling_screenshot(5000, {2000: 1}).save(image_directory / "scroll.png")
    make_textured_image(2).save(image_directory / "photo.png")
    connection = apsw.Connection(str(tmp_path / "photos.db"))
    collection = sqlcbir.Collection(connection)
    collection.ingest(image_directory, workers=1)
    connection.execute(
        "DELETE FROM cbir_strips; DELETE FROM cbir_tiles; UPDATE cbir_keypoints SET points = x'01000100'"
    )
    assert collection.lookup(make_textured_image(1)).unchecked == 1

    collection.ingest(image_directory, workers=1)
    shutil.rmtree(image_directory)
    matches = collection.lookup(make_textured_image(1))
    assert ([match.path for match in matches], matches.unchecked) == (["images/scroll.png"], 0)
    assert connection.execute("SELECT max(length(points)) FROM cbir_keypoints").get == 4


@pytest.mark.parametrize("blob", [b"", "text", b"\xff" * 40, b"\x00\x00\xff\xff", b"\x01\x00\x02\x00\x05\x00abcde"])
def test_invalid_tiles_blob_has_no_tiles(blob):
    assert list(tiles.unpack_tiles(blob)) == []


@pytest.mark.parametrize("size", [(299, 100), (300, 100), (100, 300), (100, 299), (1, 1), (None, None)])
def test_sql_condition_agrees_with_is_long_image(size):
    sql = f"SELECT {LONG_IMAGE_CONDITION} FROM (SELECT ? AS width, ? AS height)"
    assert bool(apsw.Connection(":memory:").execute(sql, size).get) == tiles.is_long_image(*size)
