"""The inputs of a comparison: images whose pixels are decoded on demand, without a database and on any thread."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from PIL import Image

from sqlcbir.arrays import UInt8Array
from sqlcbir.descriptors.fingerprint import extract_fingerprint
from sqlcbir.descriptors.keypoints.extract import (
    DETECTOR_PIXEL_COUNT,
    find_keypoints,
    prepare_detector_input,
    project_descriptors,
)
from sqlcbir.descriptors.keypoints.tiles import (
    STRIP_SHORT_SIDE,
    TileBox,
    compute_strip_length,
    is_long_image,
    list_tile_boxes,
)
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import ImageError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.imaging.decode import FEATURE_IMAGE_SIDE, ImageSource, decode_image, encode_thumbnail
from sqlcbir.imaging.downscale import fit_size
from sqlcbir.imaging.full_resolution import HighResImage, load_high_res, load_thumbnail
from sqlcbir.imaging.loader import read_image_bytes
from sqlcbir.matching.keypoints.inverted_index import KeypointProbes, make_probes

# A photo may cover a small part of a screenshot or a collage, so a query is analysed at a higher resolution than
# the stored images.
_PREVIEW_SIDE = 560
_PIXELS_PER_PEAK = 350
_MIN_PEAK_LIMIT = 400
# A small crop has far finer detail than its original's thumbnail. Downscaling to this area equalizes the scales.
_CROP_PIXEL_COUNT = 17_000
_SECONDARY_PEAK_RATIO = 0.7
# A long query is probed in overlapping windows of this many tiles, each with the resolution of an ordinary query.
_WINDOW_TILE_COUNT = 2
_QUERY_STRIP_SHORT_SIDE = 340
_PAGE_SIDE = 1600  # The longer side at which the photos in a screenshot are probed and compared.


@dataclass(eq=False)
class ImageHandle:
    """The attributes of an image, with lazy access to its pixels. `size` is the file size in bytes."""

    width: int | None
    height: int | None
    size: int | None
    hash: bytes | None
    taken_at: str | None
    fingerprint: UInt8Array

    @property
    def pixel_count(self) -> int:
        return (self.width or 0) * (self.height or 0)

    def load_preview(self) -> HighResImage | None:
        """Return a low-resolution decode, or None if no pixels are available."""
        raise NotImplementedError

    def load_high_res(self, min_side: int) -> HighResImage | None:
        """Return a decode whose longer side is at least `min_side` or full size, or None if it is unreadable."""
        raise NotImplementedError

    def load_thumbnail(self) -> HighResImage | None:
        """Return the decoded thumbnail that the image has, or would have if it were stored."""
        return self.load_preview()

    def load_grayscale(self) -> Image.Image | None:
        """Return the upright luma for partial matching: the strip of a long image, or else that of the preview."""
        if is_long_image(self.width, self.height) and (strip := self._load_strip()):
            return strip
        preview = self.load_preview()
        return preview.grayscale if preview else None

    def _load_strip(self) -> Image.Image | None:
        """Return the strip of a long image, or None if only its preview is available."""
        raise NotImplementedError

    def _decode_strip(self, short_side: int = STRIP_SHORT_SIDE) -> Image.Image | None:
        """Return the strip of a long image with at most `short_side` pixels across, or None if it is unreadable."""
        length = compute_strip_length((self.width or 1, self.height or 1), short_side)
        image = self.load_high_res(length)
        return image.resize_grayscale(fit_size(image.size, (length, length))) if image else None


@dataclass(eq=False)
class QueryImage(ImageHandle):
    """A decoded query image, with lazily extracted keypoint probes."""

    _source: ImageSource | ImageHandle = field(repr=False)
    _preview: HighResImage | None = field(repr=False)
    _detailed_grayscale: Image.Image | None = field(default=None, repr=False)

    def load_preview(self) -> HighResImage | None:
        return self._preview

    def load_high_res(self, min_side: int) -> HighResImage | None:
        if isinstance(self._source, ImageHandle):
            return self._source.load_high_res(min_side)
        if self._preview and (self._preview.is_full_resolution or max(self._preview.pixels.size) >= min_side):
            return self._preview
        return load_high_res(self._source, min_side)

    def load_thumbnail(self) -> HighResImage | None:
        return self._preview if isinstance(self._source, ImageHandle) else self._thumbnail

    def load_grayscale(self) -> Image.Image | None:
        return self._detailed_grayscale or super().load_grayscale()

    def load_detailed_query(self) -> QueryImage:
        """Return this query with a `load_grayscale` that resolves the small photos in a screenshot."""
        image = self.load_high_res(_PAGE_SIDE)
        if image is None:
            return self
        side = min(_PAGE_SIDE, max(image.pixels.size))
        return replace(self, _detailed_grayscale=image.resize_grayscale(fit_size(image.size, (side, side))))

    def extract_box_probes(self, box: TileBox) -> KeypointProbes | None:
        """Return the probes of `box` as if it were one photo, or None if the query has no pixels."""
        luma = self.load_grayscale()
        return _extract_probes(box.crop_image(luma), DETECTOR_PIXEL_COUNT, _MIN_PEAK_LIMIT, 2) if luma else None

    def _load_strip(self) -> Image.Image | None:
        return self._source.load_grayscale() if isinstance(self._source, ImageHandle) else self._strip

    @cached_property
    def _strip(self) -> Image.Image | None:
        return self._decode_strip(_QUERY_STRIP_SHORT_SIDE) if self._preview else None

    @cached_property
    def _thumbnail(self) -> HighResImage:
        assert not isinstance(self._source, ImageHandle)
        decoded_image = decode_image(self._source)
        return load_thumbnail(encode_thumbnail(decoded_image), (decoded_image.width, decoded_image.height))

    @cached_property
    def probes(self) -> KeypointProbes | None:
        """The probes for the keypoint index, or None if the query has no pixels."""
        return _extract_query_probes(self._preview.grayscale) if self._preview else None

    @cached_property
    def window_probes(self) -> list[tuple[TileBox, KeypointProbes]]:
        """The box and the probes of each window of a long query. It is empty for any other query."""
        strip = self.load_grayscale() if is_long_image(self.width, self.height) else None
        if strip is None:
            return []
        boxes = list_tile_boxes(strip.size, _WINDOW_TILE_COUNT)
        return [(box, _extract_query_probes(box.crop_image(strip))) for box in boxes]

    def precompute_probes(self) -> QueryImage:
        """Compute and cache the probes now, so that the database's thread does not have to. Return `self`."""
        _ = self.probes, self.window_probes
        return self

    def extract_crop_probes(self) -> KeypointProbes | None:
        """Return probes for a second pass that targets small crops, or None if the query has no pixels."""
        return (
            _extract_probes(self._preview.grayscale, _CROP_PIXEL_COUNT, _MIN_PEAK_LIMIT // 2, multiprobe_bits=4)
            if self._preview
            else None
        )


def read_query_image(source: ImageSource, name: str = "The image") -> QueryImage:
    """Decode `source` into a query. `name` identifies a bytes `source` in error messages."""
    if blob.is_features(source):
        raise ImageError("A lookup compares pixels, so it takes the image itself and not its features.")
    if isinstance(source, str | os.PathLike):
        source, name = read_image_bytes(source), os.fsdecode(source)
    elif isinstance(source, bytearray | memoryview):
        source = bytes(source)
    preview = load_high_res(source, _PREVIEW_SIDE, name)
    size = (
        fit_size(preview.size, (FEATURE_IMAGE_SIDE, FEATURE_IMAGE_SIDE))
        if max(preview.size) > FEATURE_IMAGE_SIDE
        else preview.size
    )
    fingerprint = extract_fingerprint(
        np.array(preview.exif_orientation.make_upright(preview.resize_to_srgb(size, Image.Resampling.HAMMING)))
    )
    byte_count, digest = (len(source), compute_content_hash(source)) if isinstance(source, bytes) else (None, None)
    return QueryImage(
        *preview.exif_orientation.size, byte_count, digest, preview.taken_at, fingerprint, source, preview
    )


def build_stored_query(image: ImageHandle) -> QueryImage:
    """Return a query for the stored `image`."""
    fields = image.width, image.height, image.size, image.hash, image.taken_at, image.fingerprint
    return QueryImage(*fields, image, image.load_preview())


def _extract_query_probes(gray_image: Image.Image) -> KeypointProbes:
    """Return the probes of `gray_image` at its own resolution, or at the detector's if that is higher."""
    pixel_count = max(DETECTOR_PIXEL_COUNT, gray_image.width * gray_image.height)
    max_peak_count = max(_MIN_PEAK_LIMIT, pixel_count // _PIXELS_PER_PEAK)
    return _extract_probes(gray_image, pixel_count, max_peak_count, multiprobe_bits=2)


def _extract_probes(
    gray_image: Image.Image, pixel_count: int, max_peak_count: int, multiprobe_bits: int
) -> KeypointProbes:
    """Return probes for up to `max_peak_count` peaks of `gray_image`, resized to about `pixel_count` pixels.

    `multiprobe_bits` is the number of least certain code bits that are also probed flipped.
    """
    detector_input = prepare_detector_input(gray_image, pixel_count)
    geometry, descriptors = find_keypoints(detector_input, max_peak_count, _SECONDARY_PEAK_RATIO)
    return make_probes(
        (detector_input.shape[1], detector_input.shape[0]), geometry, project_descriptors(descriptors), multiprobe_bits
    )
