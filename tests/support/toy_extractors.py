"""The functions of a toy extractor. Worker processes import this module."""

import os


def extract_palette(image):
    """Return the process id and the size of the preview, and one row for each of its color bands."""
    return {
        "cbir_palette": [(os.getpid(), *image.preview.size)],
        "cbir_palette_bands": [(band,) for band in image.preview.getbands()],
    }


def extract_revised_palette(image):
    return extract_palette(image) | {"cbir_palette_bands": [("revised",)]}


def extract_byte_count(image):
    """Return the size of the encoded image, and whether reading it decoded the image."""
    return {"cbir_palette": [(len(image.source), "decoded" in vars(image), None)]}


def convert_to_grayscale(preview):
    """The preprocessor of a toy model: 4 × 4 grayscale pixels."""
    return preview.convert("L").resize((4, 4))
