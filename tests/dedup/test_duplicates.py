import csv
import io
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from benchmarks import duplicates as duplicates_benchmark
from benchmarks.support.augmentations import AUGMENTATIONS, COMMON_EDITS
from sqlcbir.dedup.grouping.candidate_pairs import generate_candidate_pairs
from sqlcbir.descriptors.fingerprint import extract_fingerprint
from sqlcbir.descriptors.orientation import apply_orientation
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import DatabaseError, FeaturesError, OptionError
from sqlcbir.matching.fingerprint import MIN_COPY_SCORE, compare_fingerprints
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

# The large cases test the grouping, which does not depend on the driver.
one_driver = pytest.mark.parametrize("connect", ["apsw"], indirect=True)


@pytest.fixture
def make_collection(connect):
    def make_collection(items):
        collection = sqlcbir.Collection(connect())
        collection.add(items, thumbnails=False)
        return collection

    return make_collection


def get_group_paths(groups):
    return [[member.path for member in group] for group in groups]


def make_crossfade(step_count):
    """Return `step_count` (name, pixels) frames. Adjacent frames are similar; the first and last are unrelated."""
    start, end = (np.random.default_rng(seed).normal(0, 30, (48, 64, 1)).repeat(3, axis=2) for seed in (1, 2))
    frames = [128 + start * np.cos(angle) + end * np.sin(angle) for angle in np.linspace(0, np.pi / 2, step_count)]
    return [(f"{index:03}", frame.clip(0, 255).astype(np.uint8)) for index, frame in enumerate(frames)]


def test_groups_copies_by_fingerprint_without_thumbnails(make_collection):
    original = make_shapes_image(1, (320, 240))
    items = [
        ("small", encode_to_bytes(AUGMENTATIONS["half size"](original))),
        ("compressed", encode_to_bytes(AUGMENTATIONS["turned 90"](original), "JPEG")),
        ("a (copy)", encode_to_bytes(original)),
        ("a", encode_to_bytes(original)),
        *((f"other {seed}", make_shapes_image(seed, palette=1)) for seed in range(2, 12)),
    ]
    (group,) = make_collection(items).duplicates()
    assert [(member.id, member.path, member.width, member.orientation) for member in group] == [
        (4, "a", 320, "upright"),
        (3, "a (copy)", 320, "upright"),
        (2, "compressed", 240, "turned 90"),
        (1, "small", 160, "upright"),
    ]
    assert [(member.kind, member.spare) for member in group] == [(None, False), ("identical", False)] + [
        ("copy", False)
    ] * 2
    assert [member.score for member in group[:2]] == [None, 1]
    assert all(0.9 < member.score < 1 for member in group[2:])


def test_min_score_excludes_weaker_matches(make_collection):
    image = make_shapes_image(1)
    collection = make_collection([("a", image), ("b", image), ("c", AUGMENTATIONS["JPEG quality 25"](image))])
    assert get_group_paths(collection.duplicates()) == [["a", "b", "c"]]
    assert get_group_paths(collection.duplicates(min_score=1)) == [["a", "b"]]


@one_driver
@pytest.mark.parametrize("step_count", [12, 150])
def test_similarity_chain_is_not_grouped_transitively(make_collection, step_count):
    frames = dict(make_crossfade(step_count))
    # The largest copy is in the middle of the chain, where it is similar to both ends.
    middle_name = f"{step_count // 2:03}"
    frames[middle_name] = frames[middle_name].repeat(2, axis=0).repeat(2, axis=1)
    groups = get_group_paths(make_collection(frames.items()).duplicates())
    assert len(groups) > 1
    fingerprints = np.array([extract_fingerprint(frame) for frame in frames.values()])
    pairs = np.array([pair for group in groups for pair in combinations(map(int, group), 2)])
    assert compare_fingerprints(fingerprints, *pairs.T.copy())[0].min() >= MIN_COPY_SCORE


def test_groups_are_independent_of_insertion_order(make_collection):
    items = [(name, sqlcbir.features(frame)) for name, frame in make_crossfade(40)]
    items += [(f"{name} again", features) for name, features in items[::7]]
    shuffled = [items[index] for index in np.random.default_rng(0).permutation(len(items))]
    assert (
        get_group_paths(make_collection(shuffled).duplicates())
        == get_group_paths(make_collection(items).duplicates())
        != []
    )


@one_driver
def test_hundreds_of_noisy_copies_form_one_group(make_collection):
    pixels, rng = np.array(make_shapes_image(2, (64, 48))), np.random.default_rng(0)
    noisy_images = [(pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8) for _ in range(300)]
    (group,) = make_collection((str(index), image) for index, image in enumerate(noisy_images)).duplicates()
    assert len(group) == 300


@one_driver
def test_identical_images_form_one_group_across_chunks(make_collection):
    features = sqlcbir.features(Image.new("RGB", (8, 8), "white"))
    assert [len(group) for group in make_collection((str(index), features) for index in range(4200)).duplicates()] == [
        4200
    ]


def test_candidate_pair_count_is_linear_for_blank_images():
    blank = extract_fingerprint(np.zeros((8, 8, 3), np.uint8))
    first_indexes, _ = generate_candidate_pairs(np.tile(blank, (5000, 1)))
    assert 5000 <= len(first_indexes) <= 5000 * 10


def test_candidate_pairs_include_reoriented_copies():
    rng = np.random.default_rng(0)
    originals = [rng.integers(0, 256, (48, 48, 3), np.uint8) for _ in range(40)]
    copies = [apply_orientation(image, index % 8) // 2 for index, image in enumerate(originals)]
    unrelated_fingerprints = rng.integers(0, 256, (5000, 192), np.uint8)
    first_indexes, second_indexes = generate_candidate_pairs(
        np.vstack([*map(extract_fingerprint, originals + copies), unrelated_fingerprints])
    )
    assert {(index, index + 40) for index in range(40)} <= set(zip(first_indexes, second_indexes, strict=True))
    assert len(first_indexes) < 5000


def test_empty_and_single_image_collections_have_no_groups(connect):
    connection = connect()
    collection = sqlcbir.Collection(connection)
    with pytest.raises(DatabaseError):
        collection.duplicates()
    collection.add([("a", make_shapes_image(1))])
    assert collection.duplicates() == []
    connection.execute("DELETE FROM cbir_images")
    assert collection.duplicates() == []


def test_corrupt_features_error_names_image_id(connect):
    connection = connect()
    collection = sqlcbir.Collection(connection)
    collection.add([("a", make_shapes_image(1)), ("b", make_shapes_image(2))])
    connection.execute("UPDATE cbir_images SET features = ? WHERE id = 2", (blob.MAGIC,))
    with pytest.raises(FeaturesError, match="Image 2"):
        collection.duplicates()


@pytest.mark.parametrize("min_score", [-0.1, 90, float("nan"), "high"])
def test_rejects_invalid_min_score(make_collection, min_score):
    with pytest.raises(OptionError, match="minimum score"):
        make_collection([("a", make_shapes_image(1))]).duplicates(min_score)


def test_cli_prints_paths_relative_to_working_directory_and_deletes_nothing(library, run_cli, monkeypatch):
    assert run_cli("duplicates", "photos.db", "--json").stdout == "[]\n"
    with Image.open("photos/birch/3.png") as original:
        AUGMENTATIONS["mirrored"](original).save("photos/dune/copy.jpg")
    run_cli("ingest", "photos.db", "photos")
    monkeypatch.chdir("photos/dune")

    (group,) = json.loads(run_cli("duplicates", "../../photos.db", "--json").stdout)
    rows = list(csv.DictReader(io.StringIO(run_cli("duplicates", "../../photos.db", "--csv").stdout)))
    table = run_cli("duplicates", "../../photos.db")

    assert [Path(member["path"]).name for member in group] == ["3.png", "copy.jpg"]
    assert [member["size"] for member in group] == [Path(member["path"]).stat().st_size for member in group]
    assert rows == [
        {"group": "1", **{key: "" if value is None else str(value) for key, value in member.items()}}
        for member in group
    ]
    assert "mirrored" in table.stdout
    assert "Spare copies: 0 " in table.stderr


def test_groups_copies_and_common_edits_of_real_photos(dataset_directory):
    paths = sorted(dataset_directory.glob("wang/*/*"))[::8]
    copy_results = duplicates_benchmark.measure_grouping_recall(paths, duplicates_benchmark.COPY_AUGMENTATIONS, "copy")
    assert {
        name: (grouped_fraction, keeper_fraction)
        for name, (grouped_fraction, _, keeper_fraction) in copy_results.items()
    } == dict.fromkeys(copy_results, (1, 0))
    edit_results = duplicates_benchmark.measure_grouping_recall(paths, COMMON_EDITS, "edit")
    assert min(grouped_fraction for grouped_fraction, _, _ in edit_results.values()) >= 0.95
    assert max(spare_fraction for _, spare_fraction, _ in edit_results.values()) == 0
