"""The entry point of decoding: converts any `ImageSource` to a small, upright, opaque sRGB image."""

import io
import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from sqlcbir.arrays import UInt8Array
from sqlcbir.errors import CbirError, ImageError
from sqlcbir.imaging.color.bit_depth import convert_array_to_image
from sqlcbir.imaging.color.icc import convert_to_srgb
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.downscale import ReducedImage, reduce_crop
from sqlcbir.imaging.formats import detect_format_from_name
from sqlcbir.imaging.limits import MAX_PIXELS
from sqlcbir.imaging.loader import ImageCallback, read_image_path, read_image_stream
from sqlcbir.imaging.orientation import ExifOrientation
from sqlcbir.imaging.pillow_internals import enforce_strict_decoding
from sqlcbir.metadata.blocks import MetadataBlocks
from sqlcbir.metadata.pillow_blocks import find_image_blocks
from sqlcbir.metadata.reader import load_metadata, parse_blocks
from sqlcbir.metadata.record import PhotoMetadata

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any]

FEATURE_IMAGE_SIDE = 192
_MAX_PREVIEW_SIDE = 384
_THUMBNAIL_QUALITY = 80
_MAX_CONVERTED_SIDE, _CONVERTED_QUALITY = 6000, 92  # A 24-megapixel photo keeps its full resolution.


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, or a crop of it. It is never upscaled.

    pixels: the input of feature extraction; uint8 (height, width, 3), C-contiguous, 192 on the longest side.
    preview: the same content for display; RGB without metadata, 192 to 384 on the longest side.
    default_preview: `preview` as it is without a `preview_side`.
    width, height: the upright size of the uncropped original.
    metadata_blocks: the unparsed metadata that the decoder exposed.
    """

    pixels: UInt8Array
    preview: Image.Image
    default_preview: Image.Image
    width: int
    height: int
    metadata_blocks: MetadataBlocks

    @cached_property
    def metadata(self) -> PhotoMetadata:
        """The parsed `metadata_blocks`. With the bytes of a file, `read_photo_metadata` finds more."""
        return parse_blocks(self.metadata_blocks)

    @property
    def taken_at(self) -> str | None:
        """The time as "YYYY-MM-DD HH:MM:SS" on the camera's clock."""
        return self.metadata.taken_at


def decode_image(
    source: ImageSource, *, crop: Crop | None = None, preview_side: int | None = None, format_hint: str | None = None
) -> DecodedImage:
    """Decode `source` (a path, encoded bytes, a PIL image or an array), or the `crop` of it.

    `preview_side` is the minimum longest side of the preview, if the original is that large; it does not affect
    `pixels`. `format_hint` is the format that the file name of encoded bytes implies.

    Raises `ImageError`, or `OptionError` if `crop` extends outside the image.
    """
    decoded = read_image(source, partial(_build_decoded_image, crop=crop, preview_side=preview_side or 0), format_hint)
    longest_side = max(crop.width, crop.height) if crop else max(decoded.width, decoded.height)
    if preview_side and max(decoded.preview.size) < min(preview_side, longest_side):
        return replace(
            decoded,
            preview=read_image(
                source, partial(_build_large_preview, crop=crop, preview_side=preview_side), format_hint
            ),
        )
    return decoded


def encode_thumbnail(image: DecodedImage) -> bytes:
    """Return `image.default_preview` as a JPEG without EXIF, GPS, profile or comment. It is upright sRGB."""
    encoded = io.BytesIO()
    image.default_preview.save(encoded, "JPEG", quality=_THUMBNAIL_QUALITY)
    return encoded.getvalue()


def convert_to_jpeg(content: bytes, file_name: str = "") -> bytes:
    """Return the encoded image `content` as a large, upright sRGB JPEG that has only its pixels."""
    image = decode_image(content, preview_side=_MAX_CONVERTED_SIDE, format_hint=detect_format_from_name(file_name))
    encoded = io.BytesIO()
    image.preview.save(encoded, "JPEG", quality=_CONVERTED_QUALITY)
    return encoded.getvalue()


def read_image[T](source: ImageSource, callback: ImageCallback[T], format_hint: str | None = None) -> T:
    """Open `source` as a PIL image and return `callback(image)`. For `format_hint`, see `decode_image`."""
    if isinstance(source, bytes | bytearray | memoryview):
        return read_image_stream(io.BytesIO(bytes(source)), callback, format_hint=format_hint)
    if isinstance(source, str | os.PathLike):
        return read_image_path(source, callback)
    if isinstance(source, np.ndarray):
        return callback(convert_array_to_image(source))
    if isinstance(source, Image.Image):
        return _read_pil_image(source, callback)
    hint = " Pass what its read() returns." if isinstance(source, io.IOBase) else ""
    raise ImageError(
        f"Expected an image as a path, encoded bytes, a PIL image or an array, got {type(source).__name__}.{hint}"
    )


def _read_pil_image[T](image: Image.Image, callback: ImageCallback[T]) -> T:
    if 0 in image.size:
        raise ImageError(f"The image is {image.width} x {image.height} pixels, so it is empty.")
    try:
        if isinstance(image, ImageFile.ImageFile) and image.fp and _should_reopen(image):
            return read_image_stream(image.fp, callback)
        with enforce_strict_decoding("The image", MAX_PIXELS):
            image.load()
            return callback(image)
    except CbirError:
        raise
    except Exception as error:
        raise ImageError(f"The PIL image is closed or its file is damaged ({error!r}).") from error


def _should_reopen(image: ImageFile.ImageFile) -> bool:
    """Return True if `image` is unloaded and unmodified, and its format has its own decoder class in this package."""
    is_unmodified = bool(image.tile) and not image.decoderconfig and image.tell() == 0
    return is_unmodified and image.format in ("JPEG", "MPO", "AVIF")


def _build_decoded_image(image: Image.Image, crop: Crop | None, preview_side: int) -> DecodedImage:
    orientation = _read_orientation(image)
    metadata_blocks = find_image_blocks(image)
    reduced = reduce_crop(image, orientation.map_crop_to_stored(crop), FEATURE_IMAGE_SIDE)
    feature_image = _normalize_image(reduced.resample(FEATURE_IMAGE_SIDE), image, orientation)
    fits_feature_size = max(reduced.image.size) <= FEATURE_IMAGE_SIDE
    preview = default_preview = (
        feature_image if fits_feature_size else _normalize_image(_build_preview(reduced, 0), image, orientation)
    )
    if preview_side and max(reduced.image.size) > _MAX_PREVIEW_SIDE:
        preview = _normalize_image(_build_preview(reduced, preview_side), image, orientation)
    return DecodedImage(
        np.array(feature_image),
        preview,
        default_preview,
        *orientation.size,
        metadata_blocks,
    )


def _build_large_preview(image: Image.Image, crop: Crop | None, preview_side: int) -> Image.Image:
    orientation = _read_orientation(image)
    return _normalize_image(
        reduce_crop(image, orientation.map_crop_to_stored(crop), preview_side).resample(preview_side),
        image,
        orientation,
    )


def _read_orientation(image: Image.Image) -> ExifOrientation:
    load_metadata(image)
    return ExifOrientation(image)


def _build_preview(reduced: ReducedImage, preview_side: int) -> Image.Image:
    """Return a preview of `reduced`. If a copy or a 2x reduction has a suitable size, skip the resampling."""
    longest_side = max(reduced.image.size)
    if longest_side <= _MAX_PREVIEW_SIDE:
        return reduced.image.copy()
    if 2 * preview_side <= longest_side <= 2 * _MAX_PREVIEW_SIDE:
        return reduced.image.reduce(2)
    return reduced.resample(min(longest_side, max(preview_side, _MAX_PREVIEW_SIDE)))


def _normalize_image(downscaled: Image.Image, original: Image.Image, orientation: ExifOrientation) -> Image.Image:
    """Return `downscaled` in sRGB, upright and without metadata. `original` supplies the colour profile."""
    normalized = orientation.make_upright(convert_to_srgb(downscaled, original.info))
    normalized.info = {}
    return normalized
