"""The TIFF decoder's entry point. It corrects Pillow's interpretation of samples with more than 8 bits."""

from typing import IO, Any

from PIL import Image
from PIL import TiffImagePlugin as Tiff

from sqlcbir.imaging.codecs.tiff import TiffFile, read_sample_hints
from sqlcbir.imaging.codecs.tiff_multichannel import MultichannelTiffFile

_MAX_14_BIT_HIGH_BYTE = 63


class HighDepthTiffFile(TiffFile):
    """A TIFF that Pillow can open, with its `SampleHints` in `info`."""

    _source: IO[bytes] | None = None  # Set while the first page is unloaded 16-bit RGB.

    def _open(self) -> None:
        super()._open()
        self.info["sample_hints"] = read_sample_hints(self.tag_v2)
        if self.mode in ("RGB", "RGBA") and 16 in self.tag_v2.get(Tiff.BITSPERSAMPLE, ()):
            self._source = self.fp

    def load(self) -> Any:
        """Decode the pixels. Pillow reads only the high byte of 16-bit RGB, so reread samples that may have 14 bits."""
        if self._source is None or self.tell():
            return super().load()
        source, self._source = self._source, None
        # Pillow reads uncompressed 16-bit planes as 8-bit samples.
        is_misread = self.tag_v2.get(Tiff.PLANAR_CONFIGURATION) == 2 and self.tag_v2.get(Tiff.COMPRESSION, 1) == 1
        if not is_misread:
            pixel_access = super().load()
            if any(self.im.getband(band).getextrema()[1] > _MAX_14_BIT_HIGH_BYTE for band in range(3)):
                return pixel_access
        full_depth_file = MultichannelTiffFile(source)
        decoded = full_depth_file.decode_pixels()
        if is_misread or full_depth_file.is_rescaled:
            self.im, self.tile = decoded.convert(self.mode).im, []
        return Image.Image.load(self)
