"""The input of an extractor."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from sqlcbir.imaging.decode import DecodedImage, ImageSource, decode_image, read_image
from sqlcbir.imaging.loader import read_image_bytes
from sqlcbir.metadata.reader import read_photo_metadata
from sqlcbir.metadata.record import PhotoMetadata
from sqlcbir.metadata.sidecars import Sidecar


@dataclass
class ImageInput:
    """One image, which is decoded on first use and then shared. Reading only `source` decodes nothing."""

    source: ImageSource  # The encoded bytes, or any `ImageSource` that was passed to `Collection.add`.
    format_hint: str | None = None
    is_thumbnail: bool = False  # True if `source` is the stored thumbnail instead of the original.
    preview_side: int | None = None  # The minimum longest side of `decoded.preview`, for the models.
    original_side: int | None = None  # The longest side of the original, if `source` is a thumbnail or a video's frame.
    sidecars: Sequence[Sidecar] = ()
    video_metadata: PhotoMetadata | None = None  # Set if `source` is a frame.

    @cached_property
    def metadata(self) -> PhotoMetadata:
        """The metadata of `source` and `sidecars`. No pixels are decoded, unless `source` is a PIL image."""
        if self.video_metadata:
            return self.video_metadata
        if isinstance(self.source, str | os.PathLike):
            return read_photo_metadata(read_image_bytes(self.source), self.sidecars)
        if isinstance(self.source, Image.Image | np.ndarray):
            return self.decoded.metadata
        return read_photo_metadata(self.source, self.sidecars)

    @cached_property
    def decoded(self) -> DecodedImage:
        """The decoded `source`."""
        return decode_image(self.source, preview_side=self.preview_side, format_hint=self.format_hint)

    @cached_property
    def preview(self) -> Image.Image:
        """The upright sRGB image at the size of a thumbnail, at most 384 pixels on the longest side."""
        if self.is_thumbnail:
            return read_image(self.source, lambda image: image.convert("RGB"))
        return self.decoded.default_preview

    @property
    def is_preview_downscaled(self) -> bool:
        """False if `preview` has the resolution of the original."""
        is_original = not (self.is_thumbnail or self.video_metadata)
        original_side = max(self.decoded.width, self.decoded.height) if is_original else self.original_side
        return max(self.preview.size) != original_side
