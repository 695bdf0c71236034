"""Hard augmentations, which embed, occlude or distort a photo.

Each value of the two tables takes an RGB image, a NumPy random generator, and distractor images for collages.
"""

import io
import itertools
import math
import string

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from benchmarks.support.augmentations import crop_center, rotate_hue, scale_image


def make_random_text(random, word_count):
    """Return `word_count` random lowercase words."""
    return " ".join(
        "".join(random.choice(list(string.ascii_lowercase), random.integers(2, 9))) for _ in range(word_count)
    )


def crop_randomly(image, random, side_fraction):
    """Return a crop of `image` at a random position, with `side_fraction` of its width and height."""
    width, height = round(image.width * side_fraction), round(image.height * side_fraction)
    x, y = random.integers((image.width - width + 1, image.height - height + 1)).tolist()
    return image.crop((x, y, x + width, y + height))


def embed_in_screenshot(image, random, screen_size=(750, 1624), max_image_size=(690, 900)):
    """Return a page of random text of `screen_size`, with `image` scaled to fit `max_image_size`."""
    background_color, text_color = (("white", "#222"), ("#15181c", "#ddd"))[random.integers(2)]
    page, resized = Image.new("RGB", screen_size, background_color), ImageOps.contain(image, max_image_size)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(28)
    for top in range(30, screen_size[1] - 40, 44):
        draw.text((30, top), make_random_text(random, screen_size[0] // 90), text_color, font)
    x, y = (int(random.integers(20, screen_size[axis] - resized.size[axis] - 20)) for axis in (0, 1))
    draw.rectangle((x - 30, y - 20, x + resized.width + 30, y + resized.height + 20), background_color)
    page.paste(resized, (x, y))
    return page


def add_captions(image, random):
    """Return `image` as a meme: with a caption bar above it and outlined text over it."""
    bar_height, font_size = image.height // 5, max(8, image.width // 11)
    meme = Image.new("RGB", (image.width, image.height + bar_height), "white")
    meme.paste(image, (0, bar_height))
    draw = ImageDraw.Draw(meme)
    draw.text(
        (image.width / 2, bar_height / 2),
        make_random_text(random, 4),
        "black",
        ImageFont.load_default(font_size * 0.7),
        anchor="mm",
    )
    text_center = (image.width / 2, bar_height + image.height * random.uniform(0.5, 0.88))
    stroke_options = {"stroke_width": max(1, font_size // 12), "stroke_fill": "black", "anchor": "mm"}
    draw.text(
        text_center, make_random_text(random, 3).upper(), "white", ImageFont.load_default(font_size), **stroke_options
    )
    return meme


def straighten_image(image, degrees):
    """Rotate `image` by `degrees`, and crop to the largest rectangle of the same aspect ratio with no empty corner."""
    angle = math.radians(abs(degrees))
    side_fraction = 1 / (math.cos(angle) + math.sin(angle) * max(image.size) / min(image.size))
    return crop_center(image.rotate(degrees, Image.Resampling.BICUBIC), side_fraction)


def warp_perspective(image, corners, size):
    """Return an RGBA image of `size`, with the corners of `image` mapped to `corners`, clockwise from the top left."""
    equations, source_corners = [], [(0, 0), (image.width, 0), image.size, (0, image.height)]
    for (x, y), (u, v) in zip(corners, source_corners, strict=True):
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    coefficients = np.linalg.solve(equations, np.ravel(source_corners))
    return image.convert("RGBA").transform(
        size, Image.Transform.PERSPECTIVE, tuple(coefficients), Image.Resampling.BICUBIC
    )


def _remap_image(image, map_coordinates):
    """Return `image` sampled at `map_coordinates(x, y)`, where x and y are offsets from its center in pixels."""
    center_x, center_y = image.width / 2, image.height / 2
    mesh = []
    for left, top in itertools.product(range(0, image.width, 12), range(0, image.height, 12)):
        right, bottom = left + 12, top + 12
        corners = (left, top), (left, bottom), (right, bottom), (right, top)
        sources = np.add([map_coordinates(x - center_x, y - center_y) for x, y in corners], (center_x, center_y))
        mesh.append(((left, top, right, bottom), sources.ravel().tolist()))
    return image.transform(image.size, Image.Transform.MESH, mesh, Image.Resampling.BICUBIC)


def curl_image(image, amount):
    """Return `image` with its middle column displaced vertically by `amount` of its height, as in a curled print."""
    return _remap_image(image, lambda x, y: (x, y + amount * image.height * math.cos(math.pi * x / image.width)))


def distort_radially(image, amount):
    """Return `image` with lens distortion of `amount` at its corners: barrel if positive, else pincushion."""
    coefficient = 4 * amount / (image.width**2 + image.height**2)
    return _remap_image(image, lambda x, y: np.multiply((x, y), 1 + coefficient * (x * x + y * y)))


def simulate_print_photo(image, random, skew=0.09, max_degrees=25, warp=None):
    """Simulate a photo of a white-bordered print on a table, with perspective, uneven lighting, blur and noise.

    `warp` is a function that deforms the bordered print.
    """
    size = 1200, 900
    bordered = ImageOps.expand(ImageOps.contain(image, (660, 560)), 16, "white")
    bordered = warp(bordered) if warp else bordered
    angle = math.radians(random.uniform(-max_degrees, max_degrees))
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    corners = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]) + random.uniform(-skew, skew, (4, 2))
    projected = warp_perspective(bordered, (corners * bordered.size) @ rotation + np.divide(size, 2), size)
    wood_texture = Image.fromarray(random.normal(128, 30, (180, 12)).clip(0, 255).astype(np.uint8))
    table = ImageOps.colorize(wood_texture.resize(size, Image.Resampling.BICUBIC), "#4a2c12", "#c89858")
    table.paste(projected, mask=projected)
    illumination = np.linspace(*random.uniform(0.65, 1.05, 2), size[0])[:, None] * random.uniform(0.9, 1.05, 3)
    pixels = np.asarray(table.filter(ImageFilter.GaussianBlur(1.1))) * illumination + random.normal(
        8, 3, (900, 1200, 1)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def make_collage(image, random, distractors, grid_side=2, cell_size=(400, 300)):
    """Return a `grid_side` × `grid_side` collage of `image` and random `distractors`."""
    tiles = [
        image,
        *(distractors[index] for index in random.choice(len(distractors), grid_side * grid_side - 1, replace=False)),
    ]
    sheet = Image.new("RGB", (grid_side * cell_size[0], grid_side * cell_size[1]), "white")
    for cell_index, tile in zip(random.permutation(grid_side * grid_side), tiles, strict=True):
        resized = ImageOps.fit(tile, (cell_size[0] - 8, cell_size[1] - 8))
        sheet.paste(
            resized, (int(cell_index % grid_side) * cell_size[0] + 4, int(cell_index // grid_side) * cell_size[1] + 4)
        )
    return sheet


def apply_sepia(image):
    return ImageOps.colorize(image.convert("L"), "#20100a", "#fff4dc", "#a07848")


def add_watermark(image, random, opacity=110):
    layer = Image.new("RGBA", image.size, (255, 255, 255, 0))
    draw, font = ImageDraw.Draw(layer), ImageFont.load_default(max(8, image.width // 9))
    for normalized_y in 0.2, 0.5, 0.8:
        draw.text(
            (image.width / 2, image.height * normalized_y),
            make_random_text(random, 3),
            (255, 255, 255, opacity),
            font,
            "mm",
        )
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def add_sticker(image, random):
    marked, radius = image.copy(), min(image.size) / 5
    x, y = random.uniform(0.25, 0.75, 2) * image.size
    ImageDraw.Draw(marked).ellipse((x - radius, y - radius, x + radius, y + radius), "gold", "black", 2)
    return marked


def apply_color_grade(image):
    """Increase the contrast and saturation of `image` and add a vignette, like a phone's filter."""
    enhanced = ImageEnhance.Color(ImageEnhance.Contrast(image).enhance(1.35)).enhance(1.5)
    vignette = Image.radial_gradient("L").resize(image.size).point(lambda level: level * level // 400)
    return Image.composite(Image.new("RGB", image.size), enhanced, vignette)


def encode_as_jpeg(image, quality=70):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


# The parameters of `lookup` were tuned on these augmentations.
TUNING_AUGMENTATIONS = {
    "cropped to 60% of each side": lambda image, random, _: crop_randomly(image, random, 0.6),
    "cropped to 40%": lambda image, random, _: crop_randomly(image, random, 0.4),
    "in a phone's screenshot": lambda image, random, _: embed_in_screenshot(image, random),
    "captioned above and across": lambda image, random, _: add_captions(image, random),
    "straightened by 3° to 12°": lambda image, random, _: straighten_image(
        image, random.uniform(3, 12) * random.choice((-1, 1))
    ),
    "a print, photographed askew": lambda image, random, _: simulate_print_photo(image, random),
    "one of four in a collage": make_collage,
    "sepia, mirrored and cropped to 70%": lambda image, random, _: crop_randomly(
        ImageOps.mirror(apply_sepia(image)), random, 0.7
    ),
}
# Further augmentations, for evaluation.
ADDITIONAL_AUGMENTATIONS = {
    "small in a desktop's screenshot": lambda image, random, _: embed_in_screenshot(
        image, random, (1920, 1080), (420, 420)
    ),
    "one of nine in a collage": lambda image, random, distractors: make_collage(
        image, random, distractors, 3, (300, 300)
    ),
    "a print that curls by 1%": lambda image, random, _: simulate_print_photo(
        image, random, warp=lambda bordered: curl_image(bordered, 0.01)
    ),
    "a print, with 5% of lens distortion": lambda image, random, _: simulate_print_photo(
        image, random, warp=lambda bordered: distort_radially(bordered, random.choice((-0.05, 0.05)))
    ),
    "in a scrolling screenshot": lambda image, random, _: embed_in_screenshot(image, random, (750, 7500)),
    "turned by any angle": lambda image, random, _: image.rotate(random.uniform(0, 360), Image.Resampling.BICUBIC),
    "under a watermark": lambda image, random, _: add_watermark(image, random),
    "under a sticker": lambda image, random, _: add_sticker(image, random),
    "graded and vignetted": lambda image, random, _: apply_color_grade(image),
    "hue turned, and cut square": lambda image, random, _: ImageOps.fit(rotate_hue(image, 120), (300, 300)),
    "cropped to 80% and stretched by 30%": lambda image, random, _: crop_randomly(image, random, 0.8).resize(
        (round(image.width * 1.3), image.height)
    ),
    "cropped to 80%, at 128 px": lambda image, random, _: scale_image(
        crop_randomly(image, random, 0.8), 160 / max(image.size)
    ),
}
