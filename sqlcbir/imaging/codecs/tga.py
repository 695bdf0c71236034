"""TGA decoder."""

from PIL import TgaImagePlugin


class TgaFile(TgaImagePlugin.TgaImageFile):
    """Pillow's TGA class. An alpha channel that is zero everywhere is padding, and the image is opaque."""

    def load_end(self) -> None:
        super().load_end()
        if self.mode == "RGBA" and self.im.getband(3).getbbox() is None:
            self.im.fillband(3, 255)
