import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.support import hard_negatives
from benchmarks.support.augmentations import AUGMENTATIONS
from sqlcbir.descriptors.fingerprint import extract_fingerprint
from sqlcbir.descriptors.orientation import apply_orientation
from sqlcbir.imaging.decode import decode_image
from sqlcbir.matching.fingerprint import MIN_COPY_SCORE, compare_fingerprints
from tests.support.synthetic_images import make_shapes_image


def compare_all_pairs(images):
    """Return the scores and orientations of all pairs of `images`, starting with the pairs of the first image."""
    fingerprints = np.array([extract_fingerprint(decode_image(image).pixels) for image in images])
    return compare_fingerprints(fingerprints, *map(np.array, np.triu_indices(len(images), 1)))


@pytest.mark.parametrize("size", [(192, 128), (101, 77)])
def test_each_orientation_matches_and_is_identified(size):
    pixels = np.array(make_shapes_image(1, size))
    scores, orientations = compare_all_pairs(
        [pixels, *(apply_orientation(pixels, orientation) for orientation in range(8))]
    )
    assert scores.min() > 0.999
    assert orientations[:8].tolist() == list(range(8))


@pytest.mark.parametrize("edit", ["half size", "JPEG quality 25", "WebP", "20% brighter"])
def test_edited_copy_matches(edit):
    graphics = [hard_negatives.draw_text_page(1).convert("RGB"), hard_negatives.draw_logo(2).convert("RGB")]
    for image in [*(make_shapes_image(seed, (320, 240)) for seed in range(5)), *graphics]:
        assert compare_all_pairs([image, AUGMENTATIONS[edit](image)])[0] > MIN_COPY_SCORE


@pytest.mark.parametrize(
    ("draw", "seeds"),
    [
        (lambda seed: make_shapes_image(seed, palette=0), range(30)),
        (hard_negatives.draw_logo, range(60)),
        (hard_negatives.draw_text_page, range(9)),
        (hard_negatives.draw_solid_color, range(120)),
    ],
    ids=["same palette", "logos", "pages", "uniform colors"],
)
def test_hard_negatives_do_not_match(draw, seeds):
    assert compare_all_pairs([draw(seed) for seed in seeds])[0].max() < MIN_COPY_SCORE


@pytest.mark.parametrize("radius", [15, 80])
def test_same_shape_in_different_colors_does_not_match(radius):
    images = [Image.new("RGB", (200, 200), "white") for _ in hard_negatives.FOREGROUND_COLORS]
    for image, color in zip(images, hard_negatives.FOREGROUND_COLORS, strict=True):
        ImageDraw.Draw(image).circle((100, 100), radius, color)
    assert compare_all_pairs(images)[0].max() < MIN_COPY_SCORE


@pytest.mark.parametrize("color", ["black", "white", "red", "blue"])
def test_uniform_color_matches_at_any_size(color):
    assert compare_all_pairs([Image.new("RGB", size, color) for size in [(1, 1), (3, 500), (300, 200)]])[0].min() == 1


def test_scores_are_bounded_and_symmetric_for_arbitrary_bytes():
    fingerprints = np.random.default_rng(0).integers(0, 256, (40, 192), np.uint8)
    fingerprints[:4] = np.array([0, 127, 128, 255])[:, None]
    first, second = np.indices((40, 40)).reshape(2, -1)
    scores = compare_fingerprints(fingerprints, first, second)[0].reshape(40, 40)
    assert ((scores >= 0) & (scores <= 1)).all()
    np.testing.assert_allclose(scores, scores.T)
    assert (scores.diagonal() == 1).all()
