"""Saves a rendering without overwriting a user's file. `--help` imports this module, so Pillow loads lazily."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sqlcbir.errors import ImageError, OptionError

if TYPE_CHECKING:
    from PIL import Image

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_SOFTWARE_TAG = 0x0131  # The EXIF tag's id.
_SOFTWARE_NAME = "sqlcbir"
_REPORT_SUFFIXES = (".html", ".htm")
_REPORT_MARKER = b'<meta name="generator" content="sqlcbir audit">'  # In templates/audit_page.html.


def check_output_path(path: str | Path, inputs: Iterable[str | Path]) -> None:
    """Raise OptionError if `path` cannot be written, is one of `inputs`, or is a file that sqlcbir did not render.

    Call this before any slow work.
    """
    file = Path(path)
    if file.suffix.lower() not in _IMAGE_SUFFIXES:
        raise OptionError(f"Unknown image format for {path}. End its name with {', '.join(_IMAGE_SUFFIXES)}.")
    _require_directory(file)
    if file.exists() and any(os.path.exists(input_path) and file.samefile(input_path) for input_path in inputs):
        raise OptionError(f"{path} is an input, and would be overwritten. Choose another name.")
    # This catches `--sheet a.jpg b.jpg`, where the first query is parsed as the output path.
    if file.exists() and file.stat().st_size and not _has_software_tag(file):
        raise OptionError(f"{path} exists and was not drawn by sqlcbir. Choose another name, or delete it first.")


def check_report_path(path: str | Path) -> None:
    """Raise OptionError if `path` cannot be written, or is a file other than an earlier report of an audit."""
    file = Path(path)
    if file.suffix.lower() not in _REPORT_SUFFIXES:
        raise OptionError(f"The report is an HTML file, but {path} is not named as one. End its name with .html.")
    _require_directory(file)
    if file.exists() and file.stat().st_size:
        with file.open("rb") as existing:
            if _REPORT_MARKER not in existing.read(256):
                raise OptionError(
                    f"{path} exists and is not an audit's report. Choose another name, or delete it first."
                )


def _require_directory(file: Path) -> None:
    if not file.parent.is_dir():
        raise OptionError(f"There is no directory {file.parent} for {file.name}. Create it first.")


def save_image(image: Image.Image, path: str | Path) -> None:
    """Save `image` to `path`, with an EXIF Software tag that lets a later run overwrite it."""
    exif = image.getexif()
    exif[_SOFTWARE_TAG] = _SOFTWARE_NAME
    image.save(path, quality=92, exif=exif)
    logging.getLogger("sqlcbir").info("Saved %s", path)


def _has_software_tag(file: Path) -> bool:
    from sqlcbir.imaging.loader import read_image_path

    try:
        return read_image_path(file, lambda image: bool(image.getexif().get(_SOFTWARE_TAG) == _SOFTWARE_NAME))
    except ImageError:
        return False
