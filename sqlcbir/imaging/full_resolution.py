"""Decodes an image for pairwise comparison: high-resolution pixels, alpha, and a hash of the later frames."""

import hashlib
import io
import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from sqlcbir.errors import ImageError
from sqlcbir.imaging.codecs.jpeg_integrity import has_damaged_scan
from sqlcbir.imaging.color.icc import ColorSpace, convert_to_srgb, identify_color_space
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.decode import ImageSource, read_image
from sqlcbir.imaging.downscale import reduce_crop
from sqlcbir.imaging.encoding_info import EncodingInfo, read_encoding_info
from sqlcbir.imaging.formats import detect_format_from_name
from sqlcbir.imaging.loader import read_image_stream
from sqlcbir.imaging.orientation import ExifOrientation
from sqlcbir.imaging.resampling import Box, resize_image
from sqlcbir.metadata.inventory import Inventory, build_inventory
from sqlcbir.metadata.reader import Metadata, load_metadata

ImageSize = tuple[int, int]

# An image with many more pixels is downscaled during decoding.
_MAX_PIXEL_COUNT = 26_000_000
_GRAYSCALE_PIXEL_COUNT = 230_000
_THUMBNAIL_SIDE, _SAMPLE_SIDE = 64, 576
_EDGE_RADIUS = 4  # Resampling leaves arbitrary colours within this many pixels of a visible pixel.
_MAX_FILL_COLORS = 16
# A stored thumbnail has no metadata, and searching for it would take as long as the decode.
_THUMBNAIL_ENCODING = EncodingInfo(
    "JPEG",
    is_lossless=False,
    has_palette=False,
    frame_count=1,
    has_raw_data=False,
    metadata=Metadata(None, None, None, None, has_camera=False, is_exported=False),
    quantization_steps=None,
)
_REDUCING_GAP = 3  # Pillow averages blocks first if it downscales by at least twice this factor.


@dataclass(frozen=True, eq=False)
class HighResImage:
    """A decoded image. EXIF orientation is not applied to `pixels`, because JPEG blocks lie on the stored grid."""

    content: bytes  # The file's bytes. Empty if the source was not a file.
    encoding: EncodingInfo
    taken_at: str | None
    size: ImageSize  # The size in the file. `pixels` may be smaller.
    pixels: Image.Image  # Composited over white, in the file's color space.
    box: Box  # The region of `pixels` that the image covers.
    alpha: Image.Image | None  # None if the image is fully opaque.
    exif_orientation: ExifOrientation
    info: dict[Any, Any]
    _last_resized: dict[ImageSize, Image.Image] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_full_resolution(self) -> bool:
        """Whether `pixels` was decoded without downscaling."""
        return self.pixels.size == self.size

    @property
    def block_side(self) -> int:
        """The side of the square of the file's pixels that each of `pixels` averages."""
        return max(1, round(self.size[0] / self.pixels.width))

    def resize_to_srgb(self, size: ImageSize, resample: Image.Resampling = Image.Resampling.LANCZOS) -> Image.Image:
        """Return the image resized to `size` with `resample`, in sRGB. The result may be shared."""
        return convert_to_srgb(self._resize(size, resample), self.info)

    def resize_samples(self, size: ImageSize) -> Image.Image:
        """Return the image resized to `size` as RGB in the file's color space, without clipping to the sRGB gamut."""
        resized = self._resize(size, Image.Resampling.LANCZOS)
        return resized if resized.mode == "RGB" else resized.convert("RGB")

    def _resize(self, size: ImageSize, resample: Image.Resampling) -> Image.Image:
        reduction = max(self.pixels.width / size[0], self.pixels.height / size[1])
        if resample == Image.Resampling.LANCZOS and reduction < 2 * _REDUCING_GAP:
            return self.resize_exactly(size, resample)
        return self.pixels.resize(size, resample, self.box, _REDUCING_GAP)

    def resize_exactly(self, size: ImageSize, resample: Image.Resampling) -> Image.Image:
        """Return `pixels` resized to `size` by `resample` alone. The result may be shared, so do not modify it.

        The last Lanczos result is cached, because both the comparison and the check of a derivation need it.
        """
        if size == self.pixels.size and self.box == (0, 0, *size):
            return self.pixels
        if resample != Image.Resampling.LANCZOS:
            return resize_image(self.pixels, size, resample, self.box, self.block_side)
        if (resized := self._last_resized.get(size)) is None:
            self._last_resized.clear()
            resized = self._last_resized[size] = resize_image(self.pixels, size, resample, self.box, self.block_side)
        return resized

    @cached_property
    def color_space(self) -> ColorSpace:
        return identify_color_space(self.pixels.mode, self.info)

    @cached_property
    def is_damaged(self) -> bool:
        """Whether the file is truncated or corrupt, although it decodes."""
        if not self.content:
            return False
        try:
            return self.inventory.is_damaged or (self.encoding.format_name == "JPEG" and has_damaged_scan(self.content))
        except ImageError:
            return True

    def compute_luma(self) -> Image.Image:
        """Return the luma of the sample values without color management, as the encoder received them."""
        luma = self.extract_luma()
        return luma if self.box == (0, 0, *luma.size) else luma.resize(luma.size, Image.Resampling.LANCZOS, self.box)

    def decode_stored_luma(self) -> Image.Image:
        """Return the luma plane. A JPEG's Y channel is decoded directly at full size, because RGB conversion clips."""
        if self.encoding.quantization_steps and self.content:
            return read_image_stream(io.BytesIO(self.content), _decode_y_channel)
        return self.compute_luma()

    def resize_alpha(self, size: ImageSize) -> Image.Image:
        """Return the alpha channel resized to `size`, or 255 everywhere for an opaque image."""
        if self.alpha is None:
            return Image.new("L", size, 255)
        return self.alpha.resize(size, Image.Resampling.LANCZOS, reducing_gap=_REDUCING_GAP)

    @cached_property
    def grayscale(self) -> Image.Image:
        """The upright luma, downscaled for keypoint detection."""
        scale = (_GRAYSCALE_PIXEL_COUNT / (self.pixels.width * self.pixels.height)) ** 0.5
        scale = scale if scale < 0.85 else 1
        size = max(1, round(self.pixels.width * scale)), max(1, round(self.pixels.height * scale))
        return self.resize_grayscale(size)

    def resize_grayscale(self, size: ImageSize) -> Image.Image:
        """Return the luma resized to `size`, and then made upright."""
        return self.exif_orientation.make_upright(
            self.extract_luma().resize(size, Image.Resampling.BICUBIC, self.box, reducing_gap=1.5)
        )

    def resize_to_square(self, side: int) -> Image.Image:
        """Return luma and alpha as an LA image of `side` × `side` pixels, which normalizes size and aspect ratio."""
        size = side, side
        return Image.merge(
            "LA", [self.resize_to_srgb(size, Image.Resampling.HAMMING).convert("L"), self.resize_alpha(size)]
        )

    @cached_property
    def square_thumbnail(self) -> Image.Image:
        """The result of `resize_to_square` at `_THUMBNAIL_SIDE`. A large image is sampled first."""
        if min(self.pixels.size) < 2 * _SAMPLE_SIDE:
            return self.resize_to_square(_THUMBNAIL_SIDE)
        sample = self.pixels.resize((_SAMPLE_SIDE, _SAMPLE_SIDE), Image.Resampling.NEAREST, self.box)
        return replace(self, pixels=sample, box=(0, 0, *sample.size)).resize_to_square(_THUMBNAIL_SIDE)

    @cached_property
    def later_frames_hash(self) -> bytes:
        """The SHA-256 of the duration of every frame or page, and of the pixels of those after the first."""
        return read_image_stream(io.BytesIO(self.content), _hash_later_frames)

    @cached_property
    def inventory(self) -> Inventory:
        return build_inventory(self.content, "RAW" if self.encoding.has_raw_data else self.encoding.format_name)

    @cached_property
    def hidden_color_hash(self) -> bytes | None:
        """The hash of the colors under transparent pixels.

        None for an opaque image, and for WebP, AVIF and HEIC, whose encoders fill those regions arbitrarily.
        """
        if self.alpha is None or self.encoding.format_name not in ("PNG", "TIFF", "BMP", "TGA"):
            return None
        return read_image_stream(io.BytesIO(self.content), _hash_hidden_colors)

    def extract_luma(self) -> Image.Image:
        """Return the luma of all of `pixels`, of which the image covers `box`."""
        return self.pixels.getchannel(0) if self.pixels.mode == "LAB" else self.pixels.convert("L")


def load_high_res(source: ImageSource, side: int, name: str = "The image") -> HighResImage:
    """Decode `source` with at least `side` pixels along its longer side, if it has that many. `name` is for errors."""
    if isinstance(source, bytes):
        return read_image_stream(
            io.BytesIO(source),
            partial(_decode_high_res, content=source, side=side),
            name,
            detect_format_from_name(name),
        )
    return read_image(source, partial(_decode_high_res, content=b"", side=side))


def load_thumbnail(jpeg: bytes, original_size: ImageSize | None) -> HighResImage:
    """Decode the stored thumbnail `jpeg` of an image of `original_size`, which is None if unknown."""
    decode = partial(_decode_high_res, content=jpeg, side=512, encoding=_THUMBNAIL_ENCODING)
    thumbnail = read_image_stream(io.BytesIO(jpeg), decode, "The thumbnail")
    if original_size and thumbnail.is_full_resolution:
        # After block averaging, the last row and column cover the image only partly.
        block_side = 1 << max(0, round(math.log2(max(original_size) / max(thumbnail.size))))
        if thumbnail.size == (-(-original_size[0] // block_side), -(-original_size[1] // block_side)):
            return replace(thumbnail, box=(0, 0, original_size[0] / block_side, original_size[1] / block_side))
    return thumbnail


def _decode_high_res(
    image: Image.Image, content: bytes, side: int, encoding: EncodingInfo | None = None
) -> HighResImage:
    load_metadata(image)
    size, orientation, encoding = image.size, ExifOrientation(image), encoding or read_encoding_info(image, content)
    side = min(side, int(max(size) * (_MAX_PIXEL_COUNT / math.prod(size)) ** 0.5))
    # `reduce_crop` retains at least twice the requested side, unless that side divides the image's side exactly.
    half_side = side // 2 + 1
    reduced = reduce_crop(image, Crop(0, 0, *size), half_side + (max(size) % half_side == 0))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha and alpha.getextrema()[0] == 255:
        alpha = None
    return HighResImage(
        content, encoding, encoding.metadata.taken_at, size, reduced.image, reduced.box, alpha, orientation, image.info
    )


def _decode_y_channel(jpeg: Image.Image) -> Image.Image:
    jpeg.draft("L", None)
    return jpeg.convert("L")


def _hash_later_frames(image: Image.Image) -> bytes:
    image.load()  # WebP and AVIF state a frame's duration only when it is decoded.
    digest = hashlib.sha256(repr(float(image.info.get("duration", 0))).encode())
    for frame_index in range(1, getattr(image, "n_frames", 1)):
        image.seek(frame_index)
        pixels = image if image.mode.startswith(("I", "F")) else image.convert("RGBA")
        digest.update(pixels.tobytes())
        digest.update(repr((image.size, float(image.info.get("duration", 0)))).encode())
    return digest.digest()


def _hash_hidden_colors(image: Image.Image) -> bytes | None:
    """Return a hash of the colours that a background removal left at alpha 0, or None if they are only a fill."""
    rgba = image.convert("RGBA")
    near_visible = rgba.getchannel("A").point([0] + [255] * 255).filter(ImageFilter.BoxBlur(_EDGE_RADIUS))
    hidden = np.asarray(rgba).view(np.uint32)[..., 0][np.asarray(near_visible) == 0]
    return hashlib.sha256(hidden).digest() if len(np.unique(hidden)) > _MAX_FILL_COLORS else None
