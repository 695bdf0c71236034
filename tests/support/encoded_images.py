"""Builds test images, encoded files and ICC profiles."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFilter

LOSSLESS_OPTIONS = {"PNG": {}, "TIFF": {}, "BMP": {}, "WEBP": {"lossless": True}}
LOSSY_OPTIONS = {"JPEG": {"quality": 95}, "WEBP": {"quality": 95}, "AVIF": {"quality": 90, "speed": 10}}


def make_scene(width=600, height=400):
    """Return a seeded image of blurred colour blobs that differs in each of the eight orientations."""
    rng = np.random.default_rng(7)
    image = Image.fromarray(rng.integers(40, 220, (4, 6, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    draw = ImageDraw.Draw(image)
    for x, y in rng.random((25, 2)):
        draw.circle((x * width, y * height), max(width, height) / 25, tuple(rng.integers(30, 230, 3).tolist()))
    return image.filter(ImageFilter.GaussianBlur(1))


def encode_image(image, image_format="PNG", **options):
    """Return `image` encoded in `image_format`, with Pillow's save `options`."""
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def compute_mean_difference(first, second):
    """Return the mean absolute difference of two images of equal shape, on a scale of 0 to 255."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def build_exif_block(orientation=None, saved=None, **exif_ifd_tags):
    """Return an EXIF block. `saved` is the DateTime tag, and `exif_ifd_tags` are tags of the Exif IFD by name."""
    tags = Image.Exif()
    if orientation is not None:
        tags[ExifTags.Base.Orientation] = orientation
    if saved:
        tags[ExifTags.Base.DateTime] = saved
    for name, value in exif_ifd_tags.items():
        tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base[name]] = value
    return tags.tobytes()


def to_stored_orientation(orientation, image):
    """Return the pixels that a camera stores for the upright `image`, per the EXIF standard's orientation table."""
    upright = np.asarray(image)
    grid = upright.swapaxes(0, 1) if orientation >= 5 else upright
    row_step = -1 if orientation in (3, 4, 6, 7) else 1
    column_step = -1 if orientation in (2, 3, 7, 8) else 1
    return Image.fromarray(grid[::row_step, ::column_step])


def build_png_chunk(chunk_type, payload):
    """Return a PNG chunk of `chunk_type` with its length and CRC."""
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def insert_jpeg_segment(jpeg, marker, payload):
    """Return `jpeg` with a segment of `marker` and `payload` inserted after the start-of-image marker."""
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(payload) + 2) + payload + jpeg[2:]


def build_file_with_declared_size(image_format, width, height, **options):
    """Return a 16 x 16 file whose header declares the size `width` x `height`."""
    content = encode_image(make_scene(16, 16), image_format, **options)
    if image_format == "PNG":
        return content[:8] + build_png_chunk(b"IHDR", struct.pack(">II", width, height) + content[24:29]) + content[33:]
    if image_format == "JPEG":
        return content.replace(b"\x08\x00\x10\x00\x10", b"\x08" + struct.pack(">HH", height, width), 1)
    offset, struct_format = {"GIF": (6, "<HH"), "BMP": (18, "<ii")}[image_format]
    size = struct.pack(struct_format, width, height)
    return content[:offset] + size + content[offset + len(size) :]


def build_uniform_jpeg(width, height):
    """Return a mid-gray baseline JPEG without allocating its pixels. `width` and `height` are multiples of 16."""
    template = build_file_with_declared_size("JPEG", width, height)
    header = template[: template.index(b"\xff\xda") + 14]
    # With the standard tables, these 32 bits are four luma and two chroma blocks of zeros.
    return header + b"\x28\xa2\x8a\x00" * (width * height // 256) + b"\xff\xd9"


def build_icc_profile(primaries, gamma):
    """Return a matrix ICC profile. `primaries` are red, green and blue as XYZ under D50; None gives a gray profile."""

    def pack_xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256))
    tags = {b"wtpt": pack_xyz((0.9642, 1, 0.8249))}
    if primaries is None:
        tags[b"kTRC"] = curve
    else:
        for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
            tags |= {letter + b"XYZ": pack_xyz(primary), letter + b"TRC": curve}
    offset, table = 132 + 12 * len(tags), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", offset, len(data))
        offset += len(data)
    color_space = b"GRAY" if primaries is None else b"RGB "
    header = struct.pack(">I4x4s4s4s4s12x4s28x", offset, b"\2\x10\0\0", b"mntr", color_space, b"XYZ ", b"acsp")
    return (
        (header + tags[b"wtpt"][8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + b"".join(tags.values())
    )
