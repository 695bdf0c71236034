"""The layout of a contact sheet: a grid of cards, each with an image, a title and a caption."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from sqlcbir.drawing.captions import load_default_font, select_fonts, wrap_caption
from sqlcbir.errors import OptionError
from sqlcbir.imaging.downscale import fit_size

# About 90 megapixels, above which image viewers reject a file.
MAX_TILES = 1000
MARGIN = 16
BACKGROUND_COLOR, TEXT_COLOR, MUTED_TEXT_COLOR = "#f3f4f6", "#111827", "#6b7280"
_CARD_COLOR, _BORDER_COLOR, _ACCENT_COLOR = "#ffffff", "#d9dce1", "#2563eb"
_PADDING = 8
_TEXT_HEIGHT = 60
_MAX_CAPTION_LINES = 2


class SheetTile(NamedTuple):
    """The content of one card. Without an `image` it shows "no thumbnail". `highlight` adds an accent border."""

    image: Image.Image | None
    title: str
    caption: str = ""
    highlight: bool = False
    outline: Sequence[tuple[float, float]] = ()  # Vertices of a polygon to draw, normalized to [0, 1].


def draw_contact_sheet(tiles: Sequence[SheetTile], image_size: tuple[int, int] = (256, 192)) -> Image.Image:
    """Draw `tiles` in row-major order, each image scaled to fit `image_size` (width, height)."""
    if len(tiles) > MAX_TILES:
        raise OptionError(f"A sheet holds up to {MAX_TILES} images, not {len(tiles)}. Request fewer results.")
    return draw_grouped_sheet([tiles], max(1, min(len(tiles), 5), math.ceil(math.sqrt(len(tiles)))), image_size)


def draw_grouped_sheet(
    groups: Sequence[Sequence[SheetTile]], column_count: int, image_size: tuple[int, int]
) -> Image.Image:
    """Draw `groups` of tiles in a grid of `column_count` columns, each image scaled to fit `image_size`.

    A group follows the previous one after an empty cell if it fits in the rest of that row, or else starts a new row.
    """
    positioned_tiles, cell_index = [], 0
    for tiles in groups:
        if cell_index % column_count:
            cell_index += (
                1 if cell_index % column_count + 1 + len(tiles) <= column_count else -cell_index % column_count
            )
        positioned_tiles += [(*divmod(cell_index + index, column_count), tile) for index, tile in enumerate(tiles)]
        cell_index += len(tiles)
    card_size = image_size[0] + 2 * _PADDING, image_size[1] + 2 * _PADDING + _TEXT_HEIGHT
    step_x, step_y = card_size[0] + MARGIN, card_size[1] + MARGIN
    used_column_count = max((column + 1 for _, column, _ in positioned_tiles), default=1)
    sheet = Image.new(
        "RGB",
        (MARGIN + used_column_count * step_x, MARGIN + max(1, math.ceil(cell_index / column_count)) * step_y),
        BACKGROUND_COLOR,
    )
    captions = [select_fonts(tile.caption, 13)[0] for _, _, tile in positioned_tiles]
    for row, column, tile in positioned_tiles:
        sheet.paste(
            _draw_card(tile, card_size, image_size, captions), (MARGIN + column * step_x, MARGIN + row * step_y)
        )
    return sheet


def render_text_image(text: str) -> Image.Image:
    """Render a text query as an image, for use in a tile."""
    image = Image.new("RGB", (512, 384), _CARD_COLOR)
    display_text, fonts = select_fonts(text, 36)
    lines = textwrap.wrap(display_text, 24 if display_text.isascii() else 13, max_lines=8)
    draw, line_height = ImageDraw.Draw(image), 42
    first_baseline = 204 - line_height * (len(lines) - 1) // 2
    for index, line in enumerate(lines):
        fonts.draw_line(
            draw, 256 - fonts.measure_width(line) / 2, first_baseline + line_height * index, line, TEXT_COLOR
        )
    return image


def _draw_card(
    tile: SheetTile, card_size: tuple[int, int], image_size: tuple[int, int], captions: Sequence[str]
) -> Image.Image:
    card = Image.new("RGB", card_size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(card)
    border_color, border_width = (_ACCENT_COLOR, 3) if tile.highlight else (_BORDER_COLOR, 1)
    draw.rounded_rectangle((0, 0, card_size[0] - 1, card_size[1] - 1), 8, _CARD_COLOR, border_color, border_width)
    center_x, center_y = _PADDING + image_size[0] // 2, _PADDING + image_size[1] // 2
    if tile.image is None:
        draw.text((center_x, center_y), "no thumbnail", MUTED_TEXT_COLOR, load_default_font(13), anchor="mm")
    else:
        resized = tile.image.resize(fit_size(tile.image.size, image_size), Image.Resampling.LANCZOS)
        left, top = center_x - resized.width // 2, center_y - resized.height // 2
        card.paste(resized, (left, top))
        corners = [(left + x * (resized.width - 1), top + y * (resized.height - 1)) for x, y in tile.outline]
        # A yellow line with a black border is visible on any image.
        for color, width in (("#000000", 5), ("#fde047", 3)) if corners else ():
            draw.line([*corners, *corners[:2]], color, width, joint="curve")
    top = image_size[1] + _PADDING + 7
    _draw_text(draw, top, tile.title, (), _ACCENT_COLOR if tile.highlight else TEXT_COLOR, 15, image_size[0] - 4)
    _draw_text(draw, top + 21, tile.caption, captions, MUTED_TEXT_COLOR, 13, image_size[0] - 4)
    return card


def _draw_text(
    draw: ImageDraw.ImageDraw,
    top: int,
    text: str,
    other_captions: Sequence[str],
    color: str,
    font_size: int,
    max_width: int,
) -> None:
    """Draw `text` within `max_width` pixels: one line for a title, or more to distinguish it from `other_captions`."""
    display_text, fonts = select_fonts(text, font_size)
    max_line_count = _MAX_CAPTION_LINES if other_captions else 1
    lines = wrap_caption(
        display_text, other_captions, lambda line: fonts.measure_width(line) <= max_width, max_line_count
    )
    for line_index, line in enumerate(lines):
        fonts.draw_line(draw, _PADDING + 2, top + font_size + 16 * line_index, line, color)
