"""Caption text: shortens paths, wraps and truncates lines, and selects fonts that cover the characters."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile

from PIL import ImageDraw, ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's default font covers only Latin characters. Most systems have some of these fonts.
_FALLBACK_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "segoeui.ttf", "Arial Unicode.ttf"),
    *(
        "NotoSansCJK-Regular.ttc",
        "NotoSansCJK-VF.ttc",
        "wqy-microhei.ttc",
        "wqy-zenhei.ttc",
        "DroidSansFallbackFull.ttf",
    ),
    *("PingFang.ttc", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc", "msyh.ttc", "YuGothR.ttc", "malgun.ttf"),
)
_NONCHARACTER = "\U0010ffff"


def strip_common_directory(paths: Sequence[str]) -> list[str]:
    """Return each of `paths` starting at the deepest directory that contains them all."""
    split_paths = [path.replace(os.sep, "/").split("/") for path in paths]
    start = max(0, _count_common_prefix([components[:-1] for components in split_paths]) - 1)
    return ["/".join(components[start:]) for components in split_paths]


def wrap_caption(
    text: str, other_texts: Sequence[str], fits_width: Callable[[str], bool], max_line_count: int
) -> list[str]:
    """Wrap `text` into at most `max_line_count` lines, each of which satisfies `fits_width`.

    Truncation keeps the end of `text`, and the part that distinguishes it from `other_texts`.
    """
    difference_index = max(
        (_count_common_prefix([text, other_text]) for other_text in other_texts if other_text != text), default=0
    )
    shortened, lines = text[max(0, difference_index - 8) :], _wrap_text(text, fits_width, max_line_count + 1)
    if len(lines) <= max_line_count:
        return lines
    shortened = "…" * (shortened != text) + shortened
    if len(lines := _wrap_text(shortened, fits_width, max_line_count + 1)) <= max_line_count:
        return lines
    tail = text[-200:]
    while tail and not fits_width(f"…{tail}"):
        tail = tail[1:]
    return [*lines[: max_line_count - 1], f"…{tail}"]


def _count_common_prefix(sequences: Sequence[Sequence[str]]) -> int:
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def _wrap_text(text: str, fits_width: Callable[[str], bool], max_line_count: int) -> list[str]:
    """Return the first `max_line_count` lines of `text`, preferring to break after a slash or a space."""
    lines: list[str] = []
    while text and len(lines) < max_line_count:
        end = next((end for end in range(min(len(text), 80), 1, -1) if fits_width(text[:end])), 1)
        if (
            end < len(text)
            and (separator_index := max(text.rfind("/", 0, end), text.rfind(" ", 0, end))) > end * 2 // 3
        ):
            end = separator_index + 1
        lines.append(text[:end])
        text = text[end:]
    return lines


class FontStack:
    """Draws each character with the first of `fonts` that has a glyph for it, or else with the last."""

    def __init__(self, fonts: Sequence[Font]) -> None:
        self._fonts = fonts

    def measure_width(self, text: str) -> float:
        """Return the width of `text` in pixels."""
        return sum(face.getlength(run) for face, run in self._split_runs(text))

    def draw_line(self, draw: ImageDraw.ImageDraw, left: float, baseline: float, text: str, color: str) -> None:
        """Draw one line of `text` in `color`, starting at the pixel (`left`, `baseline`)."""
        for face, run in self._split_runs(text):
            draw.text((left, baseline), run, color, face, anchor="ls")
            left += face.getlength(run)

    def _split_runs(self, text: str) -> list[tuple[Font, str]]:
        return [(face, "".join(run)) for face, run in groupby(text, self._select_font)]

    def _select_font(self, character: str) -> Font:
        return next((face for face in self._fonts[:-1] if _has_glyph(face, character)), self._fonts[-1])


def select_fonts(text: str, size: int) -> tuple[str, FontStack]:
    """Return `text` and the fonts to draw it with. A character that no font has is replaced by its code point."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    if text.isascii():
        return text, FontStack([load_default_font(size)])
    # The font with the most glyphs comes first, so that shaping applies to runs that are as long as possible.
    fonts = sorted(_load_fallback_fonts(size), key=lambda face: -sum(_has_glyph(face, character) for character in text))
    missing = {character for character in text if not any(_has_glyph(face, character) for face in fonts)}
    escaped = text.translate({ord(character): f"[{ord(character):X}]" for character in missing})
    return escaped, FontStack([*fonts, load_default_font(size)])


@functools.cache
def load_default_font(size: int) -> Font:
    """Return Pillow's default font at `size` pixels."""
    return ImageFont.load_default(size)


@functools.cache
def _load_fallback_fonts(size: int) -> list[Font]:
    """Return the installed fallback fonts, followed by the default font, for text of `size` pixels."""
    installed_fonts: list[Font] = []
    for name in _FALLBACK_FONT_FILES:
        with contextlib.suppress(OSError):
            installed_fonts.append(ImageFont.truetype(name, size - 1))
    return [*installed_fonts, load_default_font(size)]


@functools.lru_cache(maxsize=16384)
def _has_glyph(face: Font, character: str) -> bool:
    """A font renders its `.notdef` glyph for every character that it lacks. Fallback fonts may lack even ASCII."""
    return bytes(face.getmask(character)) != bytes(face.getmask(_NONCHARACTER))
