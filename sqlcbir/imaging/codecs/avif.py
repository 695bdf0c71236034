"""AVIF decoder."""

from PIL import AvifImagePlugin

from sqlcbir.imaging.color.cicp import read_cicp_codes
from sqlcbir.imaging.pillow_internals import limit_avif_decoder


class AvifFile(AvifImagePlugin.AvifImageFile):
    """Pillow's AVIF class, with CICP colour codes in `info`, and `MAX_PIXELS` in place of Pillow's pixel limit."""

    def _open(self) -> None:
        super()._open()
        assert self.fp is not None
        self.info["nclx_profile"] = read_cicp_codes(self.fp)
        limit_avif_decoder(self)
