import json
import re
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.errors import OptionError
from sqlcbir.scoring.color.query_parser import QueryColor, parse_colors


@pytest.mark.parametrize(
    "value",
    [
        "#c00:60,white:20",
        " #CC0000 : 60% , White : 20 % ",
        "c00=60, white=20,",
        "#c00 60% white 20",
        "rgb(204, 0, 0):60,white:20",
        "204,0,0:60,white:20",
        "(204, 0, 0) 60%, white 20",
        "204 0 0=60, white=20",
        {(204, 0, 0): 60, "white": 20},
        {"204,0,0": 60, "white": 20},
        "#c00:25,white:20,#c00:35",
        '{"#c00": 60, "white": "20%"}',
        '["#c00:60", ["white", 20]]',
        {"#c00": 60, "white": 20.0},
        [("#c00", 60), "white:20"],
    ],
)
def test_parse_equivalent_color_syntaxes(value):
    assert parse_colors(value) == (QueryColor((204, 0, 0), None, 0.6), QueryColor((255, 255, 255), "white", 0.2))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, ["#ffa564"]) for value in ("255,165,100", "[255, 165, 100]", (255, 165, 100), [[255, 165, 100]])),
        ("light blue 60, 255,165,100", ["#add8e6", "#ffa564"]),
        ("333,666,999", ["#333333", "#666666", "#999999"]),
        ("#255,#165,#100", ["#225555", "#116655", "#110000"]),
        ("000,111,222", ["#000000", "#111111", "#222222"]),
    ],
)
def test_parse_bare_rgb_triple_as_one_color(value, expected):
    assert [color.hex for color in parse_colors(value)] == expected


def test_percentages_are_optional():
    assert [color.fraction for color in parse_colors("red, blue:0, #0f0")] == [None, 0, None]
    assert parse_colors("red blue") == parse_colors({"red": None, "blue": None})


def test_parse_color_name_with_spaces():
    assert parse_colors("Light Blue:30, dark slate gray") == parse_colors("lightblue:30,darkslategray")


@pytest.mark.parametrize(
    "text", ["red and white", "Red & White", "red white", "red+white", "red, and white", "red with white", "red;white"]
)
def test_conjunctions_separate_colors(text):
    assert parse_colors(text) == parse_colors(["red", "white"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Sky blue and sand", ["skyblue", "sand"]),
        ("light blue dark-green white", ["lightblue", "darkgreen", "white"]),
        ("grey gray Light Grey", ["gray", "lightgray"]),
        ("sandy brown light brown", ["sandybrown", "lightbrown"]),
        ("light blue c00", ["lightblue", None]),
    ],
)
def test_longest_name_is_one_color(text, names):
    assert [color.name for color in parse_colors(text)] == names


@pytest.mark.parametrize("name", ["red", "purple", "grey", "orange", "sand"])
def test_modifiers_change_lightness(name):
    dark, plain, light = (sum(parse_colors(f"{modifier} {name}")[0].rgb) for modifier in ("dark", "", "light"))
    assert dark < plain < light


def test_every_swatch_name_is_one_color():
    script = (files("datasette_sqlcbir") / "static" / "swatches.js").read_text()
    names = re.findall(r'^  "?([\w ]+)"?: "#', script, re.MULTILINE)
    assert len(parse_colors(" ".join(f"{name}," for name in names))) == len(names) == 16


def test_percentages_over_100_are_normalized():
    assert [color.fraction for color in parse_colors("red:100,blue:25")] == [0.8, 0.2]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "got 0"),
        ("{}", "got 0"),
        ("reed", "'reed'. Did you mean 'red'"),
        ("red or white", "'or' in the colours"),
        ("green, no red", "share of 0"),
        ("blue-green", "one colour or several"),
        ("red, light", "name after 'light'"),
        ("#12", "#12"),
        ("red:", "share of red"),
        ("red:-5", "-5"),
        ("red:nan", "nan"),
        ("red:101", "101"),
        ("red:much", "much"),
        (":50", ":50"),
        ('{"red": ', "JSON"),
        ("[" * 100_000, "JSON"),
        ([(1, 2, 3, 4)], "1, 2, 3, 4"),
        ("255,165,300", "rgb"),
        ("255,165,100,255", "rgb"),
        (b"red", "bytes"),
        (",".join(f"#{number:03x}" for number in range(65)), "got 65"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_colors_raise_descriptive_error(value, message):
    with pytest.raises(OptionError, match=message):
        parse_colors(value)


@given(st.dictionaries(st.binary(min_size=3, max_size=3), st.none() | st.integers(0, 20), min_size=1, max_size=5))
def test_text_and_json_round_trip(percentages):
    mapping = {f"#{rgb.hex()}": percentage for rgb, percentage in percentages.items()}
    text = ",".join(color if percentage is None else f"{color}:{percentage}" for color, percentage in mapping.items())
    expected = tuple(
        QueryColor(tuple(rgb), None, percentage and percentage / 100) for rgb, percentage in percentages.items()
    )
    assert parse_colors(text) == parse_colors(json.dumps(mapping)) == parse_colors(expected) == expected


@given(st.text() | st.lists(st.sampled_from([*'#:=,%(){}[]". -', "red", "rgb", "hsl", "5", "c00"])).map("".join))
def test_arbitrary_text_parses_or_raises_option_error(text):
    try:
        colors = parse_colors(text)
    except OptionError:
        return
    assert 0 <= sum(color.fraction or 0 for color in colors) <= 1 + 1e-6
    assert all(0 <= component <= 255 for color in colors for component in color.rgb)
