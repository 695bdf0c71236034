import io

import pytest
from PIL import Image, ImageDraw, ImageFont

from sqlcbir.drawing import captions
from sqlcbir.drawing.captions import select_fonts, strip_common_directory, wrap_caption
from sqlcbir.drawing.grid_layout import SheetTile, draw_contact_sheet, render_text_image


def test_strip_common_directory_keeps_differing_directories():
    assert strip_common_directory(["/a/set/train/cat/1.jpg", "/a/set/test/cat/1.jpg"]) == [
        "set/train/cat/1.jpg",
        "set/test/cat/1.jpg",
    ]


def test_truncation_keeps_distinguishing_substring():
    names = [f"{'holiday ' * 10}{day} {'at the sea ' * 10}.jpg" for day in ("monday", "tuesday")]
    first, second = (wrap_caption(name, names, lambda line: len(line) <= 24, 2) for name in names)
    assert "monday" in first[0]
    assert "tuesday" in second[0]
    assert first[1].endswith("sea .jpg")


def render_line(text):
    image = Image.new("L", (300, 30))
    escaped, fonts = select_fonts(text, 14)
    fonts.draw_line(ImageDraw.Draw(image), 0, 20, escaped, "white")
    return image.tobytes()


def test_distinct_chinese_names_render_differently():
    assert render_line("花瓶") != render_line("椅子")


class SubsetFont(ImageFont.FreeTypeFont):
    """A font with glyphs only for `characters`. It renders them as Pillow's font renders `glyphs`."""

    def __init__(self, characters, glyphs, size):
        super().__init__(
            io.BytesIO(captions.load_default_font(size).font_bytes), size, layout_engine=ImageFont.Layout.BASIC
        )
        self.glyphs = dict(zip(characters, glyphs, strict=True))

    def map_text(self, text):
        return "".join(self.glyphs.get(character, "\U0010ffff") for character in text)

    def getlength(self, text, *args, **kwargs):
        return super().getlength(self.map_text(text), *args, **kwargs)

    def getmask2(self, text, *args, **kwargs):
        return super().getmask2(self.map_text(text), *args, **kwargs)


@pytest.fixture
def fonts_without_ascii(monkeypatch):
    """Replace the system's fonts with two that, like Droid Sans Fallback, have no ASCII."""
    fonts = {size: [SubsetFont("写真", "HE", size), SubsetFont("ж", "N", size)] for size in (13, 14, 15, 36)}
    monkeypatch.setattr(captions, "_load_fallback_fonts", lambda size: [*fonts[size], captions.load_default_font(size)])


@pytest.mark.usefixtures("fonts_without_ascii")
@pytest.mark.parametrize(
    ("text", "expected"), [("写真/1.jpg", "HE/1.jpg"), ("写真写真 ж1", "HEHE N1"), ("写真写真花", "HEHE[82B1]")]
)
def test_font_fallback_selects_font_per_character(text, expected):
    assert render_line(text) == render_line(expected)


@pytest.mark.usefixtures("fonts_without_ascii")
def test_ascii_renders_when_fallback_font_lacks_it():
    first, second = "写真" * 40 + "1", "写真" * 40 + "2"
    assert draw_contact_sheet([SheetTile(None, first)]) != draw_contact_sheet([SheetTile(None, second)])
    assert draw_contact_sheet([SheetTile(None, "", first)]) != draw_contact_sheet([SheetTile(None, "", second)])
    assert render_text_image("写真写真1") != render_text_image("写真写真2")
