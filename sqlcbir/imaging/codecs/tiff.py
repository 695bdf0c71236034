"""TIFF decoder, and detection of TIFF-based RAW files."""

from contextlib import suppress
from typing import IO

from PIL import ExifTags, ImageFile, TiffImagePlugin

from sqlcbir.imaging.color.levels import SampleHints

_Tag = ExifTags.Base
_RAW_PHOTOMETRICS = (32803, 34892)  # PhotometricInterpretation: colour filter array, and linear RAW.
_GDAL_NO_DATA_TAG = 42113
_WHITE_LEVELS = [2**bit_count - 1 for bit_count in range(9, 16)]


class TiffFile(TiffImagePlugin.TiffImageFile):
    """The first page, in its stored orientation.

    Pillow's class rotates the pixels at full size, and fails to load them if the EXIF block is corrupt.
    """

    def _open(self) -> None:
        super()._open()
        self._size = self.tag_v2[TiffImagePlugin.IMAGEWIDTH], self.tag_v2[TiffImagePlugin.IMAGELENGTH]

    def load_prepare(self) -> None:
        ImageFile.ImageFile.load_prepare(self)

    def load_end(self) -> None:
        pass


def read_first_ifd(file: IO[bytes]) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Return the tags of the first image file directory (IFD) of a TIFF or BigTIFF `file`."""
    file.seek(0)
    header = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if b"+" in header[2:4] else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def read_sample_hints(tags: TiffImagePlugin.ImageFileDirectory_v2) -> SampleHints:
    """Return what `tags` declare about high-bit-depth samples. A corrupt tag counts as absent."""
    white_level = no_data_value = None
    with suppress(KeyError, TypeError, ValueError):
        declared_maximum = tags[_Tag.MaxSampleValue]
        white_level = max(declared_maximum) if isinstance(declared_maximum, tuple) else declared_maximum
    with suppress(KeyError, TypeError, ValueError):
        no_data_value = float(tags[_GDAL_NO_DATA_TAG])
    return SampleHints(
        white_level=white_level if white_level in _WHITE_LEVELS else None,
        no_data_value=no_data_value,
        is_inverted=tags.get(_Tag.PhotometricInterpretation) == 0,
        has_profile=TiffImagePlugin.ICCPROFILE in tags,
    )


def is_raw_tiff(file: IO[bytes]) -> bool:
    """Return True if the first IFD of `file` holds sensor data, or a preview with SubIFDs, as in most RAW formats."""
    with suppress(Exception):  # The TIFF decoder reports any corruption.
        tags = read_first_ifd(file)
        starts_with_preview = tags.get(_Tag.NewSubfileType) == 1 or _Tag.ImageWidth not in tags
        return tags.get(_Tag.PhotometricInterpretation) in _RAW_PHOTOMETRICS or (
            starts_with_preview and _Tag.SubIFDs in tags
        )
    return False
