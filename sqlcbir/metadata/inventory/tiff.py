"""Lists the contents of a TIFF file."""

import hashlib

from PIL import ExifTags

from sqlcbir.metadata.inventory.exif import add_directory, read_image_data
from sqlcbir.metadata.inventory.ifd import Directory, TiffReader
from sqlcbir.metadata.inventory.items import InventoryBuilder

_Tag = ExifTags.Base
# The number of colour samples for each PhotometricInterpretation: grey twice, RGB, palette, CMYK, YCbCr and Lab.
_COLOR_SAMPLE_COUNTS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_COLOR_MODELS = {5: "CMYK", 8: "Lab"}
_ALPHA_SAMPLE_TYPES = (1, 2)
_LAYOUT_TAGS = (
    _Tag.ImageWidth,
    _Tag.BitsPerSample,
    _Tag.PhotometricInterpretation,
    _Tag.SamplesPerPixel,
    _Tag.ExtraSamples,
    _Tag.SampleFormat,
)


def parse_tiff(builder: InventoryBuilder, content: bytes) -> None:
    reader = TiffReader(builder, content)
    offset = reader.first_offset
    while offset:
        page = reader.read_directory(offset)
        add_directory(builder, reader, page)
        _add_samples(builder, page, read_image_data(builder, reader, page))
        offset = page.next_offset
    builder.add_unreferenced_bytes("unreferenced bytes", content, reader.ranges)


def _add_samples(builder: InventoryBuilder, page: Directory, strips: list[bytes]) -> None:
    """Add the image data if it has samples that an 8-bit RGBA decode omits."""
    builder.charge(sum(len(field.data) for field in page.fields if field.tag in _LAYOUT_TAGS) // 8)
    layout = {field.tag: field.get_integers() for field in page.fields if field.tag in _LAYOUT_TAGS}

    def get_values(tag: int, default: int) -> list[int]:
        return layout.get(tag) or [default]

    photometric = get_values(_Tag.PhotometricInterpretation, 1)[0]
    bit_depth = max(get_values(_Tag.BitsPerSample, 1))
    alpha_count = get_values(_Tag.ExtraSamples, 0)[0] in _ALPHA_SAMPLE_TYPES
    if photometric in _COLOR_MODELS:
        builder.add_item(f"{_COLOR_MODELS[photometric]} samples", b"")
    if photometric not in _COLOR_SAMPLE_COUNTS:
        label = "RAW data or an unknown colour model"
    elif get_values(_Tag.SamplesPerPixel, 1)[0] > _COLOR_SAMPLE_COUNTS[photometric] + alpha_count:
        label = "an extra sample that is not alpha"
    elif bit_depth > 8 or set(get_values(_Tag.SampleFormat, 1)) != {1}:
        label = f"{bit_depth}-bit samples"
    else:
        return
    digest = hashlib.sha256(repr(sorted(layout.items())).encode())
    for strip in strips:
        digest.update(strip)
    builder.add_item(label, digest.digest())
