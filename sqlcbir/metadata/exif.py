"""Reads EXIF, the TIFF directories in which a camera stores its settings, time and position."""

import contextlib
import math
import struct
from collections.abc import Container

from PIL import ExifTags

from sqlcbir.metadata import values
from sqlcbir.metadata.blocks import RAW_SIGNATURES, MetadataBlocks
from sqlcbir.metadata.inventory.ifd import Field, TiffReader
from sqlcbir.metadata.inventory.items import InventoryBuilder, LimitError
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.timestamps import parse_first_timestamp

_Tag, _GpsTag = ExifTags.Base, ExifTags.GPS
_TAG_NAMES = """
    Make Model LensModel FocalLength FocalLengthIn35mmFilm FNumber ApertureValue ExposureTime ShutterSpeedValue
    ISOSpeedRatings RecommendedExposureIndex ISOSpeed Rating ImageDescription Artist UserComment XPTitle XPComment
    XPAuthor XPKeywords DateTime DateTimeOriginal DateTimeDigitized SubsecTimeOriginal OffsetTime OffsetTimeOriginal
    OffsetTimeDigitized ExifImageWidth ExifImageHeight ExifOffset GPSInfo FocalPlaneXResolution FocalPlaneYResolution
    FocalPlaneResolutionUnit
"""
_PANASONIC_ISO_TAG = 0x17
EXIF_TAGS = frozenset({_PANASONIC_ISO_TAG, *(_Tag[name].value for name in _TAG_NAMES.split())})
_GPS_TAGS = range(_GpsTag.GPSLatitudeRef, _GpsTag.GPSAltitude + 1)
_MAX_NUMBER_BYTES = 64
_MAX_TEXT_BYTES = 4 * values.MAX_CAPTION_LENGTH
# Cameras write these as the description of every photo.
_PLACEHOLDER_SUFFIXES = ("DIGITAL CAMERA", "SONY DSC", "CAMERA PICTURES")
_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_INCH = 25.4
_MM_BY_RESOLUTION_UNIT: dict[float, float] = {3: 10, 4: 1, 5: 0.001}  # The default is the inch.


class ExifDirectory(dict[int, Field]):
    """Fields by tag. An absent or invalid one reads as "" or NaN."""

    def get_bytes(self, tag: int) -> bytes:
        field = self.get(tag)
        return field.data if field and len(field.data) <= _MAX_TEXT_BYTES else b""

    def get_text(self, tag: int) -> str:
        if tag not in self or not self[tag].dtype.endswith("1"):
            return ""
        return values.decode_text(self.get_bytes(tag).partition(b"\0")[0]).strip()

    def get_windows_text(self, tag: int) -> str:
        """Return the value of one of the XP tags, which are UTF-16LE in either byte order of the file."""
        return self.get_bytes(tag).decode("utf-16-le", "ignore").partition("\0")[0] if tag in self else ""

    def get_numbers(self, tag: int) -> list[float]:
        if (field := self.get(tag)) is None or len(field.data) > _MAX_NUMBER_BYTES:
            return []
        if field.field_type == 2:  # Some phones write numbers as ASCII.
            return list(map(values.parse_number, self.get_text(tag).replace(",", " ").split()))
        return list(field.get_numbers().tolist())

    def get_number(self, tag: int) -> float:
        return next(iter(self.get_numbers(tag)), math.nan) if tag in self else math.nan

    def get_fraction(self, tag: int) -> tuple[int, int]:
        """Return the numerator and the denominator of a single unsigned rational, or else zeros."""
        if (field := self.get(tag)) is None or (field.field_type, len(field.data)) != (5, 8):
            return 0, 0
        return struct.unpack(">II" if field.dtype.startswith(">") else "<II", field.data)

    @property
    def is_modified(self) -> bool:
        """Whether the file was saved after the exposure."""
        return "" < self.get_text(_Tag.DateTimeOriginal) < self.get_text(_Tag.DateTime)


def read_directories(blocks: MetadataBlocks) -> tuple[ExifDirectory, ExifDirectory]:
    """Return the fields of IFD0 and the EXIF IFD together, since RAW files and editors mix them, and the GPS fields."""
    tags, gps, builder = ExifDirectory(), ExifDirectory(), InventoryBuilder(0)

    for block in blocks.exif:
        with contextlib.suppress(ValueError, LimitError):
            reader = TiffReader(builder, block, RAW_SIGNATURES)
            primary = ExifDirectory(reader.read_fields(reader.first_offset, EXIF_TAGS))
            tags.update(primary | _read_subdirectory(reader, primary.get_number(_Tag.ExifOffset), EXIF_TAGS) | tags)
            gps.update(_read_subdirectory(reader, primary.get_number(_Tag.GPSInfo), _GPS_TAGS) | gps)
    if blocks.gps:
        with contextlib.suppress(ValueError, LimitError):
            reader = TiffReader(builder, blocks.gps)
            gps.update(reader.read_fields(reader.first_offset, _GPS_TAGS))
    return tags, gps


def build_exif_source(tags: ExifDirectory, gps: ExifDirectory) -> MetadataSource:
    """Return the statements of the directories from `read_directories`."""
    text, number, clean = tags.get_text, tags.get_number, values.clean_text
    latitude, longitude = values.validate_coordinates(
        values.convert_to_degrees(gps.get_numbers(_GpsTag.GPSLatitude), gps.get_text(_GpsTag.GPSLatitudeRef)),
        values.convert_to_degrees(gps.get_numbers(_GpsTag.GPSLongitude), gps.get_text(_GpsTag.GPSLongitudeRef)),
    )
    description = clean(text(_Tag.ImageDescription), values.MAX_CAPTION_LENGTH)
    is_placeholder = (description or "").endswith(_PLACEHOLDER_SUFFIXES)
    windows_comment = clean(tags.get_windows_text(_Tag.XPComment), values.MAX_CAPTION_LENGTH)
    iso_tags = _Tag.ISOSpeedRatings, _Tag.RecommendedExposureIndex, _Tag.ISOSpeed, _PANASONIC_ISO_TAG
    fields = PhotoMetadata(
        make=clean(text(_Tag.Make)),
        model=clean(text(_Tag.Model)),
        lens=clean(text(_Tag.LensModel)),
        focal_length=values.select_positive(number(_Tag.FocalLength)),
        focal_length_35mm=values.select_positive(number(_Tag.FocalLengthIn35mmFilm)),
        f_number=values.select_positive(number(_Tag.FNumber)) or _read_apex(tags, _Tag.ApertureValue, 0.5),
        exposure_time=values.select_positive(number(_Tag.ExposureTime)) or _read_apex(tags, _Tag.ShutterSpeedValue, -1),
        iso=values.select_iso(*map(number, iso_tags)),
        latitude=latitude,
        longitude=longitude,
        altitude=values.validate_altitude(
            gps.get_number(_GpsTag.GPSAltitude), gps.get_number(_GpsTag.GPSAltitudeRef) == 1
        ),
        caption=None if is_placeholder else description,
        creator=clean(text(_Tag.Artist)),
        modified_at=parse_first_timestamp([text(_Tag.DateTime)]),
    )
    return MetadataSource(
        fields,
        capture_times=_read_time(tags, _Tag.DateTimeOriginal, _Tag.OffsetTimeOriginal),
        digitization_times=_read_time(tags, _Tag.DateTimeDigitized, _Tag.OffsetTimeDigitized),
        fallback_caption=windows_comment or description or _read_user_comment(tags),
    )


def build_fallback_source(tags: ExifDirectory) -> MetadataSource:
    """Return what the standard fields override: the tags that Windows Explorer adds to EXIF, and derived values."""
    return MetadataSource(
        PhotoMetadata(
            focal_length_35mm=_derive_focal_length_35mm(tags),
            rating=values.validate_rating(tags.get_number(_Tag.Rating)),
            title=values.clean_text(tags.get_windows_text(_Tag.XPTitle)),
            creator=values.join_names(tags.get_windows_text(_Tag.XPAuthor).split(";")),
            keywords=values.clean_texts(tags.get_windows_text(_Tag.XPKeywords).split(";")),
        )
    )


def _read_subdirectory(reader: TiffReader, offset: float, tags: Container[int]) -> dict[int, Field]:
    return reader.read_fields(int(offset), tags) if 0 < offset < len(reader.data) else {}


def _read_apex(tags: ExifDirectory, tag: int, exponent: float) -> float | None:
    """Return the converted APEX value of `tag`. An APEX value of 0 is more often a placeholder than f/1 or 1 s."""
    return values.select_positive(values.convert_apex(tags.get_number(tag) or math.nan, exponent))


def _derive_focal_length_35mm(tags: ExifDirectory) -> float | None:
    """Return the equivalent focal length in whole millimetres, if `tags` give a plausible size of the sensor."""
    fractions = [tags.get_fraction(tag) for tag in (_Tag.FocalPlaneXResolution, _Tag.FocalPlaneYResolution)]
    if not all(numerator and denominator for numerator, denominator in fractions):
        return None
    unit_mm = _MM_BY_RESOLUTION_UNIT.get(tags.get_number(_Tag.FocalPlaneResolutionUnit), _MM_PER_INCH)
    (x_numerator, x_denominator), (y_numerator, y_denominator) = fractions
    # Canon writes a side's pixels over its inches, both times 1000, so the size survives resizing.
    is_canon_format = tags.get_text(_Tag.Make) == "Canon" and x_numerator % 1000 == y_numerator % 1000 == 0
    if is_canon_format and unit_mm == _MM_PER_INCH and x_denominator > y_denominator:
        diagonal_mm = math.hypot(x_denominator, y_denominator) / 1000 * unit_mm
    elif tags.is_modified:  # An editor updates the dimensions, but not the resolution.
        return None
    else:
        width, height = tags.get_number(_Tag.ExifImageWidth), tags.get_number(_Tag.ExifImageHeight)
        diagonal_mm = math.hypot(width * x_denominator / x_numerator, height * y_denominator / y_numerator) * unit_mm
    if not 2 < diagonal_mm < 100:
        return None
    return values.select_positive(round(tags.get_number(_Tag.FocalLength) * _FULL_FRAME_DIAGONAL_MM / diagonal_mm, 0))


def _read_time(tags: ExifDirectory, time_tag: int, offset_tag: int) -> tuple[str, ...]:
    """Return the timestamp with any UTC offset, or nothing if it is invalid."""
    text = tags.get_text(time_tag)
    offset = tags.get_text(offset_tag) or text[len("YYYY:MM:DD HH:MM:SS") :]
    if not offset and text and text == tags.get_text(_Tag.DateTime):
        offset = tags.get_text(_Tag.OffsetTime)
    return (timestamp + offset,) if (timestamp := parse_first_timestamp([text])) else ()


def _read_user_comment(tags: ExifDirectory) -> str | None:
    """Return UserComment. Some cameras store binary data in it, which counts as absent."""
    value = tags.get_bytes(_Tag.UserComment)
    character_code, data = value[:8].rstrip(b"\0 ").upper(), value[8:]
    if character_code == b"UNICODE":
        comment = _decode_utf16(data, tags[_Tag.UserComment].dtype.startswith(">")).partition("\0")[0]
    elif character_code == b"JIS":
        comment = (data if b"\x1b" in data else b"\x1b$B" + data.rstrip(b"\0 ")).decode("iso2022_jp", "ignore")
    else:  # Some writers omit the character code.
        comment = values.decode_text((data if character_code in (b"ASCII", b"") else value).partition(b"\0")[0])
    is_binary = not "".join(comment.split()).replace("\u200c", "").replace("\u200d", "").isprintable()
    return None if is_binary else values.clean_text(comment, values.MAX_CAPTION_LENGTH)


def _decode_utf16(data: bytes, is_big_endian: bool) -> str:
    """Decode a UserComment. Its byte order is the file's, unless an editor changed that without converting it."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", "ignore")
    # The high bytes of text in one script take few distinct values.
    even_count, odd_count = (len(set(data[start::2])) for start in (0, 1))
    if max(even_count, odd_count) > 2 * min(even_count, odd_count):
        is_big_endian = even_count < odd_count
    return data.decode("utf-16-be" if is_big_endian else "utf-16-le", "ignore")
