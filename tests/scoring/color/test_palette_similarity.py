import numpy as np
import pytest
from PIL import ImageColor

from benchmarks import colors as colors_benchmark
from sqlcbir.descriptors.palette import extract_palette
from sqlcbir.scoring.color.palette import compute_palette_similarities
from sqlcbir.scoring.color.query_parser import parse_colors


def make_banded_image(**percentages):
    """Return an image with `percentages` of each color (a CSS name, or "x" and a hex code), padded with gray."""
    rows = [ImageColor.getrgb(name.replace("x", "#")) for name, count in percentages.items() for _ in range(count)]
    rows += [(128, 128, 128)] * (100 - len(rows))
    return np.array(rows, np.uint8)[:, None].repeat(150, axis=1)


def score_images(colors, *images):
    palettes = np.array([extract_palette(image) for image in images])
    palettes.flags.writeable = False
    return compute_palette_similarities(palettes, parse_colors(colors))


@pytest.mark.parametrize(
    ("colors", "expected"),
    [
        ("red", [0.1**0.5, 0.6**0.5, 1]),
        ("red:60", [(10 / 60) ** 0.5, 1, 0.6**0.5]),
        ("#f00:10", [1, (10 / 60) ** 0.5, 0.1**0.5]),
        ("red:0", [1 - 0.1**0.5, 1 - 0.6**0.5, 0]),
    ],
)
def test_scores_follow_area_formula(colors, expected):
    np.testing.assert_allclose(
        score_images(colors, make_banded_image(red=10), make_banded_image(red=60), make_banded_image(red=100)),
        expected,
        atol=0.01,
    )


def test_requested_proportions_score_highest():
    exact_score, swapped_score, single_color_score = score_images(
        "#c00:60,white:20",
        make_banded_image(xc00=60, white=20),
        make_banded_image(xc00=20, white=60),
        make_banded_image(xc00=60),
    )
    assert exact_score > 0.99
    assert exact_score > swapped_score > single_color_score


def test_small_areas_of_both_colors_outrank_large_area_of_one():
    both_colors_score, single_color_score = score_images(
        "blue,yellow", make_banded_image(blue=10, yellow=10), make_banded_image(blue=100)
    )
    assert both_colors_score > single_color_score


def test_area_is_not_counted_twice_for_similar_colors():
    assert (
        score_images("#f00:50,#f80000:50", make_banded_image(red=100))[0]
        > score_images("#f00:50,#f80000:50", make_banded_image(red=50))[0]
    )


@pytest.mark.parametrize("accent", ["red", "yellow", "#f0f", "#00e5ff"])
def test_quarter_percent_accent_is_detected_on_desaturated_noise(accent):
    rng = np.random.default_rng(0)
    desaturated = (rng.integers(60, 190, (128, 192, 1)) + rng.integers(0, 40, (128, 192, 3))).astype(np.uint8)
    accented = desaturated.copy()
    accented[40:48, 90:98] = ImageColor.getrgb(accent)
    baseline_score, accent_score = score_images(accent, desaturated, accented)
    assert accent_score == pytest.approx(0.05, abs=0.01)
    assert baseline_score < 0.01


def test_basic_color_names_match_typical_shades():
    shades = {
        "red": "b3202a", "orange": "f07818", "yellow": "e8cc30", "green": "4a7030", "blue": "5a8fd0",
        "purple": "7040a0", "pink": "f080b0", "brown": "6b4423", "black": "15161a", "grey": "909294", "white": "f2f0ec",
    }  # fmt: skip
    images = [make_banded_image(**{f"x{shade}": 100}) for shade in shades.values()]
    scores = np.array([score_images(name, *images) for name in shades])
    assert scores.diagonal().min() > 0.9
    assert scores[~np.eye(len(shades), dtype=bool)].max() < 0.3


def test_every_css_name_matches_its_rgb_value():
    assert [
        name for name in list(ImageColor.colormap) if score_images(name, make_banded_image(**{name: 100}))[0] < 0.9
    ] == []


def test_score_decreases_with_color_distance():
    shades = ["xc00", "xb01010", "x902020", "x806040", "x00f"]
    assert (np.diff(score_images("#c00", *(make_banded_image(**{shade: 100}) for shade in shades))) < 0).all()


@pytest.mark.parametrize("size", [(1, 1), (1, 192), (192, 192)])
def test_score_is_independent_of_image_size(size):
    assert score_images("black", np.zeros((*size, 3), np.uint8))[0] == 1


def test_random_palettes_score_in_range_and_independent_of_batch():
    palettes = np.random.default_rng(0).integers(0, 256, (100, 64), np.uint8)
    palettes.flags.writeable = False
    colors = parse_colors("red:30,#08f,black:0")
    scores = compute_palette_similarities(palettes, colors)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert scores.tolist() == [compute_palette_similarities(palette[None], colors)[0] for palette in palettes]


def test_precision_on_red_and_yellow_cars(dataset_directory):
    precisions = colors_benchmark.measure_color_precision(dataset_directory)
    assert min(precisions["red"], precisions["yellow"]) >= 0.85
