import numpy as np
import pytest
from PIL import Image

from sqlcbir.drawing.grid_layout import MAX_TILES, SheetTile, draw_contact_sheet
from sqlcbir.errors import OptionError


def find_bounding_box(sheet, color):
    """Return the (left, top, right, bottom) of the pixels of `sheet` that have `color`."""
    rows, columns = np.nonzero((np.asarray(sheet) == color).all(axis=2))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_tiles_are_row_major_and_keep_aspect_ratio():
    colors = [(200, 10 * index, 0) for index in range(15)]
    sheet = draw_contact_sheet([SheetTile(Image.new("RGB", (40, 20), color), "title") for color in colors])
    boxes = [find_bounding_box(sheet, color) for color in colors]
    assert boxes == sorted(boxes, key=lambda box: (box[1], box[0]))
    assert len({box[1] for box in boxes}) == 3
    assert {(right - left, bottom - top) for left, top, right, bottom in boxes} == {(256, 128)}


def test_title_caption_and_highlight_are_rendered():
    tiles = [SheetTile(None, ""), SheetTile(None, "a"), SheetTile(None, "", "a"), SheetTile(None, "", highlight=True)]
    assert len({draw_contact_sheet([tile]).tobytes() for tile in tiles}) == 4


@pytest.mark.parametrize("text", ["folder/" * 900, "写真 é\n\x1b\udcff/" * 20], ids=["long", "non-printable"])
def test_truncated_title_keeps_suffix(text):
    thin_image = Image.new("RGB", (1, 900))
    assert draw_contact_sheet([SheetTile(thin_image, text + "1.jpg")]) != draw_contact_sheet(
        [SheetTile(thin_image, text + "2.jpg")]
    )


def test_sheet_accepts_no_tiles_and_rejects_too_many():
    assert min(draw_contact_sheet([]).size) > 0
    with pytest.raises(OptionError, match="up to 1000"):
        draw_contact_sheet([SheetTile(None, "")] * (MAX_TILES + 1))
