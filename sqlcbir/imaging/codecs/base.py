"""The base class of decoders for formats that Pillow cannot open."""

from typing import Any

from PIL import Image, ImageFile


class LazyImageFile(ImageFile.ImageFile):
    """A lazily decoded file. `_open` reads only the size, so that the limits are checked before decoding."""

    _is_decoded = False

    def decode_pixels(self) -> Image.Image:
        """Return the decoded image. Subclasses implement this."""
        raise NotImplementedError

    def load(self) -> Any:
        """Decode the pixels on the first call, and return Pillow's pixel accessor."""
        if not self._is_decoded:
            decoded = self.decode_pixels()
            decoded.load()
            self.im, self._mode, self._size, self._is_decoded = decoded.im, decoded.mode, decoded.size, True
        return Image.Image.load(self)
