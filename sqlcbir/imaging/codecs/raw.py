"""Camera RAW decoder, based on rawpy. It uses the embedded preview if that is large enough, which is much faster."""

import io
from contextlib import suppress

import rawpy
from PIL import ExifTags, Image

from sqlcbir.imaging.codecs.base import LazyImageFile
from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.color.bit_depth import convert_array_to_image
from sqlcbir.metadata.reader import read_photo_metadata

# Minimum longest sides, in pixels. A preview whose aspect ratio differs from the sensor's is either the photographer's
# crop or a small letterboxed image.
_MIN_PREVIEW_SIDE, _MIN_CROPPED_PREVIEW_SIDE = 640, 1000
_MIN_SIDE_FOR_HALF_SIZE = 1280
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF orientations, indexed by LibRaw's `flip`.
_MONOCHROME_OPTIONS = {"no_auto_bright": True, "gamma": (2.4, 12.92)}  # The recorded exposure, with the sRGB curve.


class RawFile(LazyImageFile):
    """A RAW file. `size` is the sensor's size, cropped to the aspect ratio of the preview."""

    format = "RAW"

    def _open(self) -> None:
        assert self.fp is not None
        content = self.fp.read()
        self._raw = rawpy.imread(io.BytesIO(content))
        sizes = self._raw.sizes
        self._mode, self._size = "RGB", (sizes.width, sizes.height)
        self._preview = self._extract_preview()
        if self._preview:
            scale = min(sizes.width / self._preview.width, sizes.height / self._preview.height)
            if not _have_same_aspect_ratio(self._preview.size, self.size):
                self._size = round(self._preview.width * scale), round(self._preview.height * scale)
            self.info |= {name: self._preview.info.get(name) for name in ("icc_profile", "nclx_profile")}
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = _ORIENTATIONS[sizes.flip % 8]
        if timestamp := read_photo_metadata(content).taken_at or self._read_libraw_timestamp():
            exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: timestamp}
        self.info["exif"] = exif.tobytes()

    def decode_pixels(self) -> Image.Image:
        """Return the embedded preview, or else the demosaiced sensor data. The result may be smaller than `size`."""
        with self._raw as raw:
            if self._preview:
                return self._preview
            half_size = max(self.size) >= _MIN_SIDE_FOR_HALF_SIZE
            options = _MONOCHROME_OPTIONS if raw.num_colors == 1 else {"use_camera_wb": True}
            return convert_array_to_image(raw.postprocess(half_size=half_size, user_flip=0, **options))

    def _read_libraw_timestamp(self) -> str | None:
        """Return LibRaw's timestamp. rawpy unpacks all sensor data for it, at several times the cost of the rest."""
        timestamp = self._raw.other.timestamp
        return f"{timestamp:%Y:%m:%d %H:%M:%S}" if timestamp and timestamp.year > 1970 else None

    def _extract_preview(self) -> Image.Image | None:
        """Return the embedded preview, or None if it is absent, undecodable, too small or rotated."""
        with suppress(Exception):  # Such as rawpy's NotImplementedError for the H.265 preview of a CR3.
            data = self._raw.extract_thumb().data
            preview = JpegFile(io.BytesIO(data)) if isinstance(data, bytes) else Image.fromarray(data)
            min_side = (
                _MIN_PREVIEW_SIDE if _have_same_aspect_ratio(preview.size, self.size) else _MIN_CROPPED_PREVIEW_SIDE
            )
            is_rotated = (preview.width - preview.height) * (self.width - self.height) < 0
            if max(preview.size) >= min(min_side, max(self.size)) and not is_rotated:
                return preview
        return None


class SensorDataFile(RawFile):
    """A RAW file whose preview is ignored."""

    def _extract_preview(self) -> None:
        return None


def _have_same_aspect_ratio(first_size: tuple[int, int], second_size: tuple[int, int]) -> bool:
    return abs(first_size[0] * second_size[1] / (first_size[1] * second_size[0]) - 1) < 0.02
