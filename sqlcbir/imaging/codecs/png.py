"""PNG decoder."""

import os
from typing import IO

from PIL import PngImagePlugin

from sqlcbir.imaging.color.cicp import is_hdr_transfer, is_srgb_code

_SIGNATURE_BYTES, _CRC_BYTES, _CICP_BYTES = 8, 4, 4


class PngFile(PngImagePlugin.PngImageFile):
    """Pillow's PNG class, with the codes of the cICP chunk in `info`."""

    def _open(self) -> None:
        assert self.fp is not None
        codes = _read_cicp_chunk(self.fp)
        self.fp.seek(0)
        super()._open()
        if len(codes) == _CICP_BYTES:
            primaries, transfer, _, is_full_range = codes
            if is_hdr_transfer(transfer):
                self.info.pop("icc_profile", None)  # It is only a fallback for viewers without HDR support.
            if not (is_srgb_code(primaries, transfer) and is_full_range):
                self.info["nclx_profile"] = {
                    "color_primaries": primaries,
                    "transfer_characteristics": transfer,
                    "is_narrow_range": not is_full_range,
                }


def _read_cicp_chunk(file: IO[bytes]) -> bytes:
    """Return the payload of the cICP chunk, which must precede the image data, or b"" if `file` has none."""
    file.seek(_SIGNATURE_BYTES)
    while (header := file.read(8))[4:].isalpha() and header[4:] != b"IDAT":
        length = int.from_bytes(header[:4])
        if header[4:] == b"cICP" and length == _CICP_BYTES:
            return file.read(length)
        file.seek(length + _CRC_BYTES, os.SEEK_CUR)
    return b""
