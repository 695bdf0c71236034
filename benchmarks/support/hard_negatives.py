"""Synthetic hard negatives: images that are similar at low resolution and are not copies. Each seed gives one image."""

import random
import string

from PIL import Image, ImageDraw, ImageFont

FOREGROUND_COLORS = ("black", "#c00", "#06c", "#093", "#f90", "#609")


def draw_logo(seed):
    """Return a centered polygon with three letters, on white, or on a transparent background for odd `seed`."""
    rng = random.Random(seed)
    image = Image.new("RGBA", (400, 400), (255, 255, 255, 0 if seed % 2 else 255))
    draw = ImageDraw.Draw(image)
    color, radius = rng.choice(FOREGROUND_COLORS), rng.choice((50, 80, 120))
    outline = {"outline": color, "width": radius // 10}
    draw.regular_polygon((200, 200, radius), rng.choice((3, 4, 6, 40)), **outline)
    letters = "".join(rng.sample(string.ascii_uppercase, 3))
    draw.text((200, 200), letters, color, ImageFont.load_default(radius * 0.6), anchor="mm")
    return image


def draw_text_page(seed):
    """Return a page of random words, in one of three layouts."""
    rng = random.Random(seed)
    size = (11, 15, 22)[seed % 3]
    image = Image.new("L", (620, 877), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for top in range(70, 800, size * 3 // 2):
        words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(300 // size))
        draw.text((60, top), " ".join(words), "black", font)
    draw.rectangle((560, 0, 620, 877), "white")
    return image


def draw_solid_color(seed):
    """Return a solid-color image. Seeds below 1,000 differ by at least 25 levels."""
    return Image.new("RGB", (160, 120), tuple(25 * (seed // divisor % 10) + 15 for divisor in (1, 10, 100)))


def draw_invoice(seed, size=(1240, 1754)):
    """Return an invoice of `size` from one template. Only the total differs: it is 1000 + `seed`."""
    image = Image.new("RGB", size, "white")
    draw, unit = ImageDraw.Draw(image), size[0] / 100
    font = ImageFont.load_default(1.6 * unit)
    draw.rectangle((0, 0, size[0], 12 * unit), "#334")
    draw.text((6 * unit, 4 * unit), "INVOICE", "white", ImageFont.load_default(4 * unit))
    for row in range(14):
        top = (24 + 5 * row) * unit
        draw.text((8 * unit, top), f"Item {row + 1}: paper, ink and postage", "black", font)
        draw.text((80 * unit, top), f"{37 * row % 90 + 10}.50", "black", font)
        draw.line((6 * unit, top + 3 * unit, 94 * unit, top + 3 * unit), "#999")
    draw.text((70 * unit, 100 * unit), f"Total due {1000 + seed}", "black", font)
    return image


def draw_screenshot(seed, photo):
    """Return a phone screenshot that shows `photo`. Seeds differ only in the clock."""
    image = Image.new("RGB", (750, 1334), "#15181c")
    image.paste(photo.resize((750, 1000)), (0, 160))
    ImageDraw.Draw(image).text((40, 20), f"{9 + seed // 60}:{seed % 60:02}", "white", ImageFont.load_default(26))
    return image


def draw_icon(seed):
    """Return a white or black arrow or polygon on a transparent background. The arrows are rotations of one another."""
    image = Image.new("RGBA", (96, 96), (255, 255, 255, 0))
    draw, color, shape = ImageDraw.Draw(image), ("white", "black")[seed % 2], seed // 2
    if shape < 4:
        draw.polygon([(10, 38), (52, 38), (52, 18), (88, 48), (52, 78), (52, 58), (10, 58)], color)
        return image.rotate(90 * shape)
    draw.regular_polygon((48, 48, 20 + 4 * (shape // 4 % 6)), 3 + shape % 4, 7 * (shape // 24), color)
    return image
