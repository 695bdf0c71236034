"""The `sqlcbir segment` command."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from sqlcbir.cli.commands.segment import command
from sqlcbir.cli.main import main
from sqlcbir.descriptors.segmentation import DEFAULT_HR, DEFAULT_HS, DEFAULT_SEGMENTATION_SIDE, KERNELS, find_regions
from sqlcbir.drawing.regions import paint_regions

RED, BLUE = (200, 30, 30), (20, 40, 220)


def run_segment(*arguments):
    return CliRunner().invoke(main, ["segment", *arguments], catch_exceptions=False)


@pytest.fixture(autouse=True)
def flag_image(tmp_path, monkeypatch):
    """An image, saved as flag.png, whose left three quarters are red and whose right quarter is blue."""
    monkeypatch.chdir(tmp_path)
    image = Image.new("RGB", (192, 96), RED)
    image.paste(BLUE, (144, 0, 192, 96))
    image.save("flag.png")
    return image


@pytest.mark.parametrize("kernel", KERNELS)
def test_segment_lists_region_colors_and_fractions(kernel):
    rows = json.loads(run_segment("flag.png", "--kernel", kernel, "--json").stdout)
    assert [(row["rank"], row["hex"], row["share"]) for row in rows] == [(1, "#c81e1e", 0.75), (2, "#1428dc", 0.25)]
    assert os.listdir() == ["flag.png"]


def test_large_bandwidths_merge_regions():
    lines = run_segment("flag.png", "--hs", "100", "--hr", "1000", "--csv").stdout.splitlines()
    assert lines[0] == "rank,l,u,v,share,hex"
    assert len(lines) == 2


def test_figure_contains_image_regions_and_palette():
    assert run_segment("flag.png", "-o", "out.png").exit_code == 0
    with Image.open("out.png") as figure:
        blue_mask = (np.asarray(figure) == BLUE).all(axis=2)
    blue_runs_per_row = np.count_nonzero(np.diff(blue_mask.astype(int), axis=1) == 1, axis=1)
    assert blue_runs_per_row[100] == 2
    assert blue_runs_per_row[-30] == 1


def test_paint_regions_preserves_positions(flag_image):
    painted = np.asarray(paint_regions(find_regions(np.array(flag_image)), (400, 200)))
    assert (painted[:, :300] == RED).all()
    assert (painted[:, 301:] == BLUE).all()
    assert painted[:, 300].min() > 170


def test_default_output_name_avoids_existing_files():
    for _ in range(2):
        run_segment("flag.png")
    assert sorted(os.listdir()) == ["flag-regions-2.png", "flag-regions.png", "flag.png"]


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 1)])
def test_segment_handles_extreme_image_sizes(size):
    Image.new("RGB", size, RED).save("odd.png")
    assert "#c81e1e" in run_segment("odd.png").stdout
    assert os.path.exists("odd-regions.png")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["flag.png", "-o", "./flag.png"], "would be overwritten"),
        (["flag.png", "-o", "nowhere/out.png"], "no directory"),
        (["gone.jpg"], "no image file at gone.jpg"),
        (["flag.png", "--hs", "0"], "hs must be"),
        (["flag.png", "--hr", "nan"], "hr must be"),
        (["flag.png", "--kernel", "box"], "epanechnikov or gaussian"),
    ],
)
def test_invalid_input_prints_error_and_writes_nothing(arguments, expected_message, flag_image):
    result = run_segment(*arguments)
    assert result.exit_code != 0
    assert expected_message in result.stderr
    assert os.listdir() == ["flag.png"]
    with Image.open("flag.png") as input_image:
        assert input_image.tobytes() == flag_image.tobytes()


def test_help_defaults_match_segmentation_constants():
    help_texts = {option.name: option.help for option in command.params if option.name != "image"}
    assert f"{DEFAULT_SEGMENTATION_SIDE}-pixel" in help_texts["hs"]
    for name, default in (("hs", f"{DEFAULT_HS:g}"), ("hr", f"{DEFAULT_HR:g}"), ("kernel", KERNELS[0])):
        assert f"[default: {default}]" in help_texts[name]
