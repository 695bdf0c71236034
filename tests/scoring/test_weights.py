import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES
from sqlcbir.errors import OptionError
from sqlcbir.scoring.weights import parse_weights


def parse_weights_to_dict(value):
    return parse_weights(value).to_dict()


@pytest.mark.parametrize("w", [0, 0.3, "0.3", " .3 ", "3e-1", 1, "1", np.float32(0.25)])
def test_scalar_weight_applies_to_color_channels(w):
    weights = parse_weights_to_dict(w)
    assert weights["color"] + weights["layout"] == pytest.approx(float(w))
    assert weights["structure"] + weights["texture"] == pytest.approx(1 - float(w))
    assert "subject" not in weights


@pytest.mark.parametrize(
    "value",
    [
        "color=3,texture=1",
        " Colour = 3 , TEXTURE = 1, ",
        "color:0.75;texture:0.25",
        "color=3,texture",
        "color=1.5e308,texture=0.5e308",
        '{"color": 3, "texture": "1", "layout": 0}',
        {"texture": 2, "color": 6},
    ],
)
def test_named_weights_are_normalized(value):
    assert parse_weights_to_dict(value) == pytest.approx({"color": 0.75, "structure": 0, "texture": 0.25, "layout": 0})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1.5, "from 0 .* to 1"),
        ("-0.1", "from 0 .* to 1"),
        ("0,5", "from 0 .* to 1"),
        (float("nan"), "from 0 .* to 1"),
        ("", "from 0 .* to 1"),
        (b"0.5", "from 0 .* to 1"),
        ('{"color": ', "named as in"),
        ("sha-pe=1", "'sha-pe', which is not a channel"),
        ("color=0,5", "'5', which is not a channel"),
        ("color=-1,texture=2", "weight of color"),
        ("color=inf", "weight of color"),
        ("color=1,colour=2", "twice"),
        ('{"color": 1, "color": 2}', "twice"),
        ("color=0", "all 0"),
        ({}, "all 0"),
    ],
)
def test_invalid_weights_raise_descriptive_error(value, message):
    with pytest.raises(OptionError, match=message):
        parse_weights(value)


TOKENS = st.sampled_from([*CHANNEL_NAMES, "subject", *'=,:;{}[]" .-e0159', "nan", "null", "1e999"])


@given(st.one_of(st.text(), st.floats(), st.integers(), st.lists(TOKENS).map("".join)))
def test_arbitrary_value_parses_or_raises_option_error(value):
    try:
        weights = parse_weights_to_dict(value).values()
    except OptionError:
        return
    assert sum(weights) == pytest.approx(1)
    assert min(weights) >= 0


def test_spaces_separate_named_weights():
    assert parse_weights("color = 3 texture") == ((0.75, 0, 0.25, 0), ())
