"""Sensitivity and invariance of the built-in channels, on synthetic images with known relations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw

from benchmarks.calibrate import fit_calibration
from benchmarks.support.augmentations import AUGMENTATIONS, COLOR_AUGMENTATIONS, scale_image
from benchmarks.support.labelled_dataset import LabelledDataset
from sqlcbir.descriptors.centroids import compute_centroid_distances
from sqlcbir.descriptors.channels.extract import BLOCKS, extract_channels, get_channel_permutations, measure_channels
from sqlcbir.descriptors.channels.registry import CHANNELS, MEAN_UNRELATED_DISTANCE
from sqlcbir.descriptors.orientation import apply_orientation
from sqlcbir.descriptors.segmentation import find_regions
from sqlcbir.imaging.decode import decode_image
from tests.support.synthetic_images import make_shapes_image


def run_extractor(function, image):
    pixels = decode_image(image).pixels
    return function(pixels, find_regions(pixels), compute_centroid_distances(pixels))


def extract_channel_bytes(image):
    return run_extractor(extract_channels, image).astype(int)


def compute_distances(first, second):
    """Map each channel name to the distance R between the images `first` and `second`, not clipped to 1."""
    differences = np.split(
        np.abs(extract_channel_bytes(first) - extract_channel_bytes(second)),
        np.cumsum([channel.size for channel in CHANNELS])[:-1],
    )
    return {
        channel.name: difference.sum() / channel.scale
        for channel, difference in zip(CHANNELS, differences, strict=True)
    }


def make_uniform_image(color):
    return Image.new("RGB", (40, 30), color)


def draw_shape(shape, color, box=(40, 40, 120, 120)):
    image = Image.new("RGB", (160, 160), "white")
    getattr(ImageDraw.Draw(image), shape)(box, color)
    return image


def draw_stripes(width, first="black", second="white"):
    bands = np.arange(192) // width % 2 == 0
    mask = Image.fromarray(np.tile(bands, (192, 1)))
    return Image.composite(
        make_uniform_image(first).resize(mask.size), make_uniform_image(second).resize(mask.size), mask
    )


def test_block_sizes_and_weights_sum_to_channel_totals():
    assert sum(channel.size for channel in CHANNELS) == 384
    for channel in CHANNELS:
        assert channel.size % 16 == 0
        assert sum(math.prod(block.shape) for block in BLOCKS[channel.name]) == channel.size
        assert sum(block.weight for block in BLOCKS[channel.name]) == pytest.approx(1)
        assert sum(
            other.weight_fraction for other in CHANNELS if other.is_color_sensitive == channel.is_color_sensitive
        ) == pytest.approx(1)


@pytest.mark.parametrize("size", [(192, 128), (191, 77), (33, 101), (5, 3)])
def test_orientation_permutes_channel_bytes(size):
    pixels = np.asarray(make_shapes_image(3, size))
    original = extract_channel_bytes(pixels)
    for orientation in range(8):
        differences = np.abs(
            extract_channel_bytes(apply_orientation(pixels, orientation)) - original[get_channel_permutations()]
        )
        assert differences[orientation].max() <= 1
        assert differences.sum(axis=1).argmin() == orientation


def test_permutations_stay_within_each_channel():
    channel_indexes = np.repeat(range(len(CHANNELS)), [channel.size for channel in CHANNELS])
    assert (np.sort(get_channel_permutations()) == np.arange(384)).all()
    assert (channel_indexes[get_channel_permutations()] == channel_indexes).all()


@settings(max_examples=60)
@given(arrays(np.uint8, st.tuples(st.integers(1, 24), st.integers(1, 24), st.just(3))))
def test_measurements_are_finite_for_arbitrary_pixels(pixels):
    assert np.isfinite(run_extractor(measure_channels, pixels)).all()


@pytest.mark.parametrize("size", [(1, 1), (1, 192), (192, 1), (192, 192)])
@pytest.mark.parametrize("color", ["black", "white", "gray", "teal"])
def test_uniform_image_channels_are_size_invariant(color, size):
    distances = compute_distances(make_uniform_image(color), make_uniform_image(color).resize(size))
    assert max(distances["color"], distances["texture"], distances["structure"]) < 0.02


@pytest.mark.parametrize(
    "colors_by_distance",
    [("red", "#d00", "darkorange", "yellow", "blue"), ("white", "#ddd", "#888", "black"), ("blue", "navy", "green")],
)
def test_color_distance_orders_uniform_colors(colors_by_distance):
    distances = [
        compute_distances(make_uniform_image(colors_by_distance[0]), make_uniform_image(color))["color"]
        for color in colors_by_distance
    ]
    assert (np.diff(distances) > 0.02).all()


def test_red_to_blue_distance_exceeds_unrelated_mean():
    assert compute_distances(make_uniform_image("red"), make_uniform_image("blue"))["color"] > MEAN_UNRELATED_DISTANCE


@pytest.mark.parametrize("color", ["blue", "green", "goldenrod"])
def test_color_responds_to_fill_and_structure_to_shape(color):
    recolored = compute_distances(draw_shape("ellipse", "red"), draw_shape("ellipse", color))
    reshaped = compute_distances(draw_shape("ellipse", "red"), draw_shape("rectangle", "red", (45, 45, 115, 115)))
    assert recolored["color"] > 3 * reshaped["color"]
    assert reshaped["structure"] > 3 * recolored["structure"]
    assert reshaped["texture"] > 2 * recolored["texture"]


def test_translation_affects_only_structure_and_layout():
    translated = compute_distances(
        draw_shape("ellipse", "red", (10, 10, 70, 70)), draw_shape("ellipse", "red", (90, 90, 150, 150))
    )
    assert max(translated["color"], translated["texture"]) < 0.02
    assert min(translated["structure"], translated["layout"]) > 0.1


def test_texture_responds_to_stripe_spacing_and_direction():
    narrow_stripes = draw_stripes(4, "navy", "skyblue")
    recolored = compute_distances(narrow_stripes, draw_stripes(4, "maroon", "pink"))["texture"]
    assert compute_distances(narrow_stripes, draw_stripes(32, "navy", "skyblue"))["texture"] > 2 * recolored
    assert compute_distances(narrow_stripes, AUGMENTATIONS["turned 90"](narrow_stripes))["texture"] > 2 * recolored


@pytest.mark.parametrize("edit", COLOR_AUGMENTATIONS)
def test_recoloring_affects_color_more_than_structure_and_texture(edit):
    samples = [
        compute_distances(make_shapes_image(seed), AUGMENTATIONS[edit](make_shapes_image(seed))) for seed in range(6)
    ]
    mean = {name: np.mean([sample[name] for sample in samples]) for name in samples[0]}
    assert max(mean["structure"], mean["texture"]) < mean["color"] * 0.6


@pytest.mark.parametrize("resample", [Image.Resampling.BOX, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_channels_are_robust_to_resampling_filter(resample):
    large = make_shapes_image(1, (960, 640))
    assert max(compute_distances(large, scale_image(large, 0.2, resample)).values()) < 0.1


def test_calibration_means_match_sample_and_are_orientation_invariant():
    measurements = np.array([run_extractor(measure_channels, make_shapes_image(seed)) for seed in range(40)])
    calibration = fit_calibration(measurements)
    means = np.concatenate([block["mean"] for block in calibration.values()])
    assert means[get_channel_permutations()] == pytest.approx(np.tile(means, (8, 1)), abs=2e-4)
    colors = calibration["colors"]["mean"]
    assert colors == pytest.approx(measurements[:, : len(colors)].mean(axis=0), abs=1e-4)


@pytest.fixture(scope="module")
def wang(dataset_directory):
    return LabelledDataset(dataset_directory / "wang")


def test_wang_precision_meets_documented_values(wang):
    mean_average_precision, precision, _ = wang.evaluate_ranking()
    assert mean_average_precision > 0.66
    assert precision > 0.83


@pytest.mark.parametrize("channel", [channel.name for channel in CHANNELS])
def test_mean_unrelated_score_is_calibrated_on_every_channel(wang, channel):
    scores = wang.score_pairs(wang.features, wang.features[370:] + wang.features[:370], channel)
    assert scores.mean() == pytest.approx(1 - MEAN_UNRELATED_DISTANCE, abs=0.025)
    assert scores.min() > 0
