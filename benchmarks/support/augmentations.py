"""Named augmentations that the benchmarks share. Each takes and returns an RGB PIL image."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def scale_image(image, factor, resample=Image.Resampling.LANCZOS):
    """Resize `image` by `factor`."""
    return image.resize([max(1, round(side * factor)) for side in image.size], resample)


def recompress_image(image, format, **options):
    """Encode `image` in `format` with Pillow's save `options`, and decode it again."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return Image.open(buffer).convert("RGB")


def crop_center(image, side_fraction):
    """Return the centre of `image`, with `side_fraction` of its width and height."""
    dx, dy = (round(side * (1 - side_fraction) / 2) for side in image.size)
    return image.crop((dx, dy, image.width - dx, image.height - dy))


def crop_top_left(image, fraction):
    """Simulate a camera shift by cropping `fraction` of the width and height from the left and top of `image`."""
    return image.crop((round(image.width * fraction), round(image.height * fraction), image.width, image.height))


def translate_right(image, fraction):
    """Translate `image` right by `fraction` of its width, keeping its size and filling the gap with black."""
    return image.transform(image.size, Image.Transform.AFFINE, (1, 0, -round(image.width * fraction), 0, 1, 0))


def rotate_hue(image, degrees):
    """Rotate the hue by `degrees` in HSV, as most editors do. This keeps saturation and value, but not lightness."""
    hsv = np.array(image.convert("HSV"))
    hsv[..., 0] += np.uint8(round(degrees / 360 * 256) % 256)
    return Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


AUGMENTATIONS = {
    "half size": lambda image: scale_image(image, 0.5),
    "JPEG quality 25": lambda image: recompress_image(image, "JPEG", quality=25),
    "WebP": lambda image: recompress_image(image, "WEBP", quality=75),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned 90": lambda image: image.transpose(Image.Transpose.ROTATE_270),
    "80% crop": lambda image: crop_center(image, 0.8),
    "10% shift": lambda image: crop_top_left(image, 0.1),
    "10% shift, black fill": lambda image: translate_right(image, 0.1),
    "20% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "hue turned 60": lambda image: rotate_hue(image, 60),
    "hue turned 120": lambda image: rotate_hue(image, 120),
    "hue turned 180": lambda image: rotate_hue(image, 180),
    "red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
}

# Common changes after which the match kind is "edit" and no longer "copy".
COMMON_EDITS = {
    "95% crop": lambda image: crop_center(image, 0.95),
    "turned by 1°": lambda image: image.rotate(1, Image.Resampling.BICUBIC),
    "3% border": lambda image: ImageOps.expand(image, round(0.03 * image.width), "white"),
    "black and white": AUGMENTATIONS["grey"],
    "warmed": lambda image: image.convert("RGB", (1.1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.85, 0)),
    "20% brighter": AUGMENTATIONS["20% brighter"],
    "40% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
}

# The augmentations that a search is invariant to with `any_orientation`, and with w = 0.
ORIENTATION_AUGMENTATIONS = ("mirrored", "turned 90")
COLOR_AUGMENTATIONS = ("grey", "hue turned 60", "hue turned 120", "hue turned 180", "red and blue swapped")
