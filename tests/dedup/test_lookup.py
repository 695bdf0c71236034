import csv
import io
import json
import os
import sqlite3
from contextlib import closing
from functools import partial

import apsw
import numpy as np
import pytest
from PIL import Image, ImageOps

import sqlcbir
from benchmarks.suites import lookup
from benchmarks.support import hard_negatives
from benchmarks.support.hard_augmentations import (
    ADDITIONAL_AUGMENTATIONS,
    TUNING_AUGMENTATIONS,
    curl_image,
    distort_radially,
    embed_in_screenshot,
    encode_as_jpeg,
    simulate_print_photo,
    warp_perspective,
)
from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation
from sqlcbir.errors import DatabaseError, ImageError, OptionError
from tests.support.synthetic_images import encode_to_bytes, make_textured_image


@pytest.fixture(scope="module")
def seeded_collection():
    """A collection of the synthetic photos with seeds 0 to 11, each named by its seed."""
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add((seed, encode_to_bytes(make_textured_image(seed), "JPEG", quality=90)) for seed in range(12))
    return collection


def summarize_matches(matches):
    return [(match.path.removeprefix("lib/"), match.kind) for match in matches]


@pytest.mark.parametrize("edit", TUNING_AUGMENTATIONS | ADDITIONAL_AUGMENTATIONS)
def test_edit_matches_only_its_original_and_absent_photo_matches_nothing(seeded_collection, edit):
    rng, other_images = np.random.default_rng(0), [make_textured_image(seed) for seed in range(100, 108)]
    edited_query, absent_query = (
        encode_as_jpeg(
            (TUNING_AUGMENTATIONS | ADDITIONAL_AUGMENTATIONS)[edit](make_textured_image(seed), rng, other_images)
        )
        for seed in (3, 50)
    )
    assert summarize_matches(seeded_collection.lookup(edited_query)) == [("3", "edit")]
    assert seeded_collection.lookup(absent_query) == []


def test_scores_decrease_from_identical_to_shot(seeded_collection):
    scene = make_textured_image(77, (640, 420))
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    query = encode_to_bytes(scene.crop((0, 0, 600, 400)))
    stored_images = {
        "shot": scene.crop((40, 20, 640, 420)),
        "edit": scene.crop((100, 0, 500, 400)),
        "copy": scene.crop((0, 0, 600, 400)).reduce(2),
    }
    collection.add({**stored_images, "identical": query, "identical 2": query})
    matches = collection.lookup(query)
    assert summarize_matches(matches) == [
        ("identical", "identical"),
        ("identical 2", "identical"),
        *((kind, kind) for kind in ("copy", "edit", "shot")),
    ]
    assert 1 == matches[1].score > matches[2].score >= 0.9 > matches[3].score >= 0.5 > matches[4].score > 0


def test_regions_use_pixel_coordinates_of_each_image(seeded_collection):
    page = Image.new("RGB", (900, 700), "white")
    page.paste(make_textured_image(5).crop((150, 100, 450, 300)).resize((450, 300)), (400, 50))
    page.paste(make_textured_image(6).resize((300, 200)), (20, 480))
    matches_by_path = {match.path: (match.region, match.query_region) for match in seeded_collection.lookup(page)}
    assert np.array(matches_by_path["6"]) == pytest.approx(np.array([(0, 0, 600, 400), (20, 480, 300, 200)]), abs=3)
    (crop,) = seeded_collection.lookup(make_textured_image(5).crop((150, 100, 450, 300)))
    assert np.array([crop.region, crop.query_region]) == pytest.approx(
        np.array([(150, 100, 300, 200), (0, 0, 300, 200)]), abs=2
    )


def test_collage_region_ends_at_tile_boundary(seeded_collection):
    collage = Image.new("RGB", (810, 400), "white")
    collage.paste(make_textured_image(1).crop((100, 0, 500, 400)), (0, 0))
    collage.paste(make_textured_image(2).crop((100, 0, 500, 400)), (410, 0))
    matches_by_path = {match.path: (match.kind, match.region) for match in seeded_collection.lookup(collage)}
    assert matches_by_path == dict.fromkeys("12", ("edit", pytest.approx((100, 0, 400, 400), abs=8)))


def test_query_outline_follows_perspective_warp(seeded_collection):
    corners = np.array([(120, 90), (690, 40), (760, 520), (60, 450)])
    (match,) = seeded_collection.lookup(warp_perspective(make_textured_image(4), corners, (800, 600)))
    distances = np.linalg.norm(np.array(match.query_outline)[:, None] * (800, 600) - corners, axis=2)
    assert distances.min(axis=0).max() < 4


@pytest.mark.parametrize("crop_box", [(0, 0, 600, 400), (100, 50, 500, 350)], ids=["full_frame", "crop"])
@pytest.mark.parametrize("orientation", range(8))
def test_match_orientation_aligns_query_with_stored_image(seeded_collection, crop_box, orientation):
    upright = np.asarray(make_textured_image(2).crop(crop_box))
    query = apply_orientation(upright, orientation)
    (match,) = seeded_collection.lookup(query)
    assert np.array_equal(apply_orientation(query, ORIENTATIONS.index(match.orientation)), upright)


def test_exif_orientation_is_applied_to_query(seeded_collection):
    exif = Image.Exif()
    exif[0x0112] = 6
    (match,) = seeded_collection.lookup(
        encode_to_bytes(make_textured_image(2).rotate(90, expand=True), "JPEG", exif=exif)
    )
    assert (match.kind, match.orientation, match.query_region) == ("copy", "upright", (0, 0, 600, 400))


def test_low_texture_images_match_as_copies():
    fog_images = [
        ImageOps.colorize(make_textured_image(seed, (12, 8)).convert("L").resize((600, 400), 3), "#999", "#ccc")
        for seed in range(5)
    ]
    logos = [hard_negatives.draw_logo(seed) for seed in range(6)]
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add(enumerate(fog_images + logos))
    for index, image in enumerate(fog_images + logos):
        assert summarize_matches(collection.lookup(image.reduce(2))) == [(str(index), "copy")]


def test_distinguishes_forms_with_same_template(workspace):
    for seed in range(9):
        workspace.save(f"lib/{seed}.png", hard_negatives.draw_invoice(seed, (827, 1169)))
    workspace.ingest()
    assert summarize_matches(
        workspace.collection.lookup(encode_to_bytes(hard_negatives.draw_invoice(6, (827, 1169)), "JPEG", quality=85))
    ) == [("6.png", "copy")]
    assert not workspace.collection.lookup(hard_negatives.draw_invoice(9, (827, 1169))).has_photo


def test_distinguishes_white_icons_with_blank_thumbnails(workspace):
    for seed in range(8, 40, 2):
        workspace.save(f"lib/{seed}.png", hard_negatives.draw_icon(seed))
    workspace.ingest()
    assert summarize_matches(
        workspace.collection.lookup(encode_to_bytes(hard_negatives.draw_icon(30), compress_level=1))
    ) == [("30.png", "copy")]
    assert workspace.collection.lookup(hard_negatives.draw_icon(30), originals=False) == []


def test_where_filter_applies_before_candidate_limit():
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add((index, make_textured_image(1).crop((0, 0, 600 - index, 400))) for index in range(20))
    assert summarize_matches(
        collection.lookup(make_textured_image(1).crop((50, 50, 350, 250)), where="path = :name", params={"name": "19"})
    ) == [("19", "edit")]


def test_lookup_by_id_excludes_self_match(workspace):
    workspace.save("lib/b.jpg", workspace.save("lib/a.jpg", make_textured_image(1)).read_bytes())
    workspace.save("lib/c.jpg", make_textured_image(1).crop((0, 0, 400, 300)))
    workspace.ingest()
    assert summarize_matches(workspace.collection.lookup(id=1)) == [("b.jpg", "identical"), ("c.jpg", "edit")]


def test_index_reflects_modified_and_deleted_images(workspace):
    crop = make_textured_image(1).crop((100, 100, 400, 300))
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    assert summarize_matches(workspace.collection.lookup(crop)) == [("a.jpg", "edit")]
    workspace.save("lib/a.jpg", make_textured_image(2))
    workspace.ingest(lookup=False)
    assert (workspace.collection.lookup(crop), workspace.collection.info()["keypoints"]) == ([], 0)
    assert workspace.ingest().keypoints_added == 1
    assert summarize_matches(workspace.collection.lookup(make_textured_image(2).crop((100, 100, 400, 300)))) == [
        ("a.jpg", "edit")
    ]
    workspace.connection.execute("DELETE FROM cbir_images")
    assert workspace.collection.lookup(make_textured_image(2)) == []


def test_without_thumbnails_compares_files_and_counts_unchecked_images(workspace):
    crop = make_textured_image(1).crop((100, 100, 400, 300))
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest(thumbnails=False, lookup=False)
    assert workspace.collection.lookup(crop).unchecked == 1
    workspace.ingest(thumbnails=False)
    assert summarize_matches(workspace.collection.lookup(crop)) == [("a.jpg", "edit")]
    os.remove("lib/a.jpg")
    assert (workspace.collection.lookup(crop), workspace.collection.lookup(crop).unchecked) == ([], 1)
    assert summarize_matches(workspace.collection.lookup(make_textured_image(1).reduce(2))) == [("a.jpg", "copy")]


@pytest.mark.parametrize(
    "keypoint_blob", [b"", b"\xff" * 15, "text", b"\xff" * (4 + 12 * 100), b"\0" * (4 + 12 * 5000)]
)
def test_corrupt_keypoints_do_not_affect_other_rows(workspace, keypoint_blob):
    for seed in 1, 2:
        workspace.save(f"lib/{seed}.jpg", make_textured_image(seed))
    workspace.ingest()
    workspace.connection.execute("UPDATE cbir_keypoints SET points = ? WHERE image_id = 1", (keypoint_blob,))
    assert summarize_matches(workspace.collection.lookup(make_textured_image(2).crop((0, 0, 300, 300)))) == [
        ("2.jpg", "edit")
    ]
    assert workspace.collection.duplicates(kind="shot") == []


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (3000, 2), (13, 13), (20_000, 30)])
def test_lookup_with_extreme_image_dimensions(workspace, size):
    image = make_textured_image(1, size)
    workspace.save("lib/a.png", image)
    workspace.save("lib/b.bmp", image)
    workspace.ingest()
    assert summarize_matches(workspace.collection.lookup("lib/a.png")) == [("a.png", "identical"), ("b.bmp", "copy")]
    assert workspace.list_groups(kind="shot") == [[("a.png", "keeper", False), ("b.bmp", "copy", True)]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, OptionError, "either an image"),
        ({"image": make_textured_image(1), "id": 1}, OptionError, "either an image"),
        ({"id": 99}, OptionError, "no image with the id 99"),
        ({"id": 1, "where": "absent"}, OptionError, "no such column"),
        ({"image": "missing.jpg"}, ImageError, "no image file at missing.jpg"),
        ({"image": b"not an image"}, ImageError, "not in a known image format"),
        ({"image": b"CBIR and so on"}, ImageError, "not its features"),
    ],
)
def test_rejects_invalid_arguments(seeded_collection, arguments, error, message):
    with pytest.raises(error, match=message):
        seeded_collection.lookup(**arguments)


def test_lookup_in_empty_database_raises(connect):
    with pytest.raises(DatabaseError, match="no images"):
        sqlcbir.Collection(connect()).lookup(make_textured_image(1))


def test_sql_lookup_rejects_paths_and_reads_no_files_by_default(workspace, monkeypatch):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    monkeypatch.setattr("sqlcbir.filesystem.source_files.read_content", None)
    sql = "SELECT kind FROM cbir_lookup(?)"
    assert workspace.connection.execute(sql, (encode_to_bytes(make_textured_image(1).reduce(2)),)).fetchall() == [
        ("copy",)
    ]
    assert workspace.connection.execute("SELECT cbir_lookup_json(NULL), cbir_lookup_json(NULL, '{\"id\": 1}')").get == (
        None,
        "[]",
    )
    with pytest.raises(ImageError, match="as a blob"):
        workspace.connection.execute(sql, ("lib/a.jpg",)).fetchall()
    with pytest.raises(OptionError, match="where or params"):
        workspace.connection.execute("SELECT * FROM cbir_lookup(NULL, '{\"k\": 1}')").fetchall()
    workspace.connection.execute("CREATE VIEW untrusted_view AS SELECT * FROM cbir_lookup('lib/a.jpg')")
    sqlcbir.register(workspace.connection, files=True)
    with pytest.raises(apsw.SQLError, match="unsafe use"):
        workspace.connection.execute("SELECT * FROM untrusted_view").fetchall()


def test_cli_reports_each_file_in_directory(workspace, run_cli):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    workspace.save("card/crop.png", make_textured_image(1).crop((100, 50, 500, 350)))
    workspace.save("card/deep/other.jpg", make_textured_image(2))
    workspace.save("card/broken.jpg", b"junk")
    workspace.save("card/notes.txt", b"hello")

    result = run_cli("lookup", "photos.db", "card", "--json", "--sheet", "sheet.png")

    results_by_query = {entry["query"]: entry for entry in json.loads(result.stdout)}
    assert {query: [match["path"] for match in entry["matches"]] for query, entry in results_by_query.items()} == {
        "card/broken.jpg": [],
        "card/crop.png": ["lib/a.jpg"],
        "card/deep/other.jpg": [],
    }
    assert "card/broken.jpg is not in a known image format" in results_by_query["card/broken.jpg"]["error"]
    assert "Found: 1. Not found: 1. Unreadable: 1." in result.stderr
    assert ".txt (1)" in result.stderr
    assert (np.asarray(Image.open("sheet.png")) == (0xFD, 0xE0, 0x47)).all(axis=2).sum() > 2000  # Outline pixels.
    rows = list(csv.DictReader(io.StringIO(run_cli("lookup", "photos.db", "card", "--csv").stdout)))
    assert [(row["query"], row["kind"]) for row in rows] == list(zip(results_by_query, ["", "edit", ""], strict=True))
    assert [result.query for result in workspace.collection.lookup_files("card")] == list(results_by_query)


def test_cli_reports_no_match_unchecked_count_and_exit_codes(workspace, run_cli):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest(lookup=False)
    result = run_cli("lookup", "photos.db", workspace.save("other.jpg", make_textured_image(2)))
    assert (result.exit_code, result.stdout) == (0, "")
    assert "was not found" in result.stderr
    assert "could not be checked for crops and edits: 1" in result.stderr
    assert "from their thumbnails: 1" in run_cli("ingest", "photos.db").stdout
    assert "could not be checked" not in run_cli("lookup", "photos.db", "other.jpg").stderr
    assert run_cli("lookup", "photos.db", workspace.save("broken.jpg", b"junk")).exit_code == 1
    assert run_cli("lookup", "photos.db").exit_code == 2


def test_database_file_is_rejected_as_query(workspace):
    """Closing a second descriptor of the database file would release the connection's POSIX locks."""
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    os.link("photos.db", "lib/db.jpg")
    assert [result.error for result in workspace.collection.lookup_files("lib")] == [
        None,
        "lib/db.jpg is the database.",
    ]
    with pytest.raises(ImageError, match="is the database"):
        workspace.collection.lookup("lib/db.jpg")


def test_top_1_accuracy_on_edited_real_photos(dataset_directory):
    paths = sorted(dataset_directory.glob("wang/*/*.jpg"))[::4]
    collection = sqlcbir.Collection(sqlite3.connect(":memory:"))
    ids = collection.add((path.name, path) for path in paths)
    queries = lookup.make_augmented_queries(paths[::10], TUNING_AUGMENTATIONS, dataset_directory).values()
    top_matches = [[collection.lookup(query)[:1] for query in edited_queries] for edited_queries in queries]
    is_correct = [
        [[match.id for match in top_match] == [image_id] for top_match, image_id in zip(row, ids[::10], strict=True)]
        for row in top_matches
    ]
    assert np.mean(is_correct) >= 0.98


def test_other_views_of_real_objects_match_only_as_shots(dataset_directory):
    with closing(apsw.Connection(":memory:")) as connection:
        collection = sqlcbir.Collection(connection)
        paths = sorted(dataset_directory.glob("objects/*/*.jpg"))[:160]
        ids = collection.add((str(path), path) for path in paths)
        kinds = {match.kind for image_id in ids for match in collection.lookup(id=image_id)}
    assert kinds == {"shot"}


@pytest.mark.parametrize("page_size", [(1170, 2532), (2560, 1440)])
def test_screenshot_names_each_of_its_small_photos(seeded_collection, page_size):
    page = embed_in_screenshot(make_textured_image(50), np.random.default_rng(0), page_size, (1, 1))
    corners_by_path = {"1": (40, 60), "4": (700, 500), "7": (300, 1100)}
    for path, corner in corners_by_path.items():
        page.paste(make_textured_image(int(path)).resize((300, 200)), corner)
    assert {match.path: (match.kind, match.query_region) for match in seeded_collection.lookup(page)} == {
        path: ("edit", pytest.approx((*corner, 300, 200), abs=6)) for path, corner in corners_by_path.items()
    }


def test_smoothly_warped_photo_is_an_edit_but_a_panned_frame_with_that_warp_is_a_shot():
    scene = make_textured_image(77, (640, 420))
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add({"frame": scene.crop((0, 0, 600, 400))})
    for warp in partial(curl_image, amount=0.01), partial(distort_radially, amount=-0.05):
        assert summarize_matches(collection.lookup(warp(scene.crop((0, 0, 600, 400))))) == [("frame", "edit")]
        assert summarize_matches(collection.lookup(warp(scene.crop((20, 0, 620, 400))))) == [("frame", "shot")]


def test_parallax_is_not_a_smooth_warp(seeded_collection):
    frame = make_textured_image(3)
    frame.paste(frame.crop((150, 100, 450, 400)), (155, 100))
    assert not seeded_collection.lookup(simulate_print_photo(frame, np.random.default_rng(0))).has_photo


def test_warped_photo_is_a_new_file_and_is_never_spare(tmp_path):
    for name, amount in ("library", 0), ("card", -0.05):
        (tmp_path / name).mkdir()
        distort_radially(make_textured_image(3), amount).save(tmp_path / name / "photo.jpg", quality=90)
    collection = sqlcbir.Collection(apsw.Connection(str(tmp_path / "photos.db")))
    collection.ingest(tmp_path / "library", workers=1)
    assert collection.new_files(tmp_path / "card") == [str(tmp_path / "card/photo.jpg")]
    collection.ingest(tmp_path / "card", workers=1)
    (group,) = collection.duplicates(kind="edit")
    assert [(member.kind, member.spare) for member in group] == [(None, False), ("edit", False)]
