"""Converts wide-gamut and HDR color that AVIF, HEIC and PNG files specify by ITU-T H.273 (CICP) codes."""

import re
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BT2020, _DISPLAY_P3 = 9, 12
_GAMMA_22, _SRGB_TRANSFER, _PQ, _HLG = 4, 13, 16, 18
_ADOBE = -1  # H.273 has no code for these primaries.
ADOBE_RGB = {"color_primaries": _ADOBE, "transfer_characteristics": _GAMMA_22}
DISPLAY_P3 = {"color_primaries": _DISPLAY_P3, "transfer_characteristics": _SRGB_TRANSFER}
# Matrices from linear RGB in these primaries to linear sRGB.
_SRGB_MATRICES = {
    _BT2020: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    _DISPLAY_P3: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
    _ADOBE: ((1.3983, -0.3983, 0.0), (0.0, 1.0, 0.0), (0.0, -0.0429, 1.0429)),
}
# HDR reference white in cd/m², and the fraction of it above which highlights are tone-mapped.
_REFERENCE_WHITE = 203
_KNEE = 0.6
# The metadata boxes precede the image data.
_HEADER_BYTES = 16384


def read_cicp_codes(file: IO[bytes]) -> dict[str, int] | None:
    """Return the CICP codes of the AVIF `file` in pillow-heif's format, or None. Pillow does not report them."""
    file.seek(0)
    box = re.search(rb"colrnclx\0(.)\0(.)", file.read(_HEADER_BYTES), re.DOTALL)
    return {"color_primaries": box[1][0], "transfer_characteristics": box[2][0]} if box else None


def is_srgb_code(primaries: int, transfer: int) -> bool:
    """Return True if the CICP codes `primaries` and `transfer` are treated as sRGB.

    Code 1 is BT.709, which has the primaries of sRGB, 2 is unspecified, and transfer 6 equals the BT.709 curve.
    """
    return primaries in (1, 2) and transfer in (1, 2, 6, _SRGB_TRANSFER)


def is_hdr_transfer(transfer: int) -> bool:
    """Return True if the CICP code `transfer` is PQ or HLG."""
    return transfer in (_PQ, _HLG)


def convert_cicp_to_srgb(
    image: Image.Image, primaries: int, transfer: int, is_narrow_range: bool = False
) -> Image.Image:
    """Convert the RGB `image` from the CICP codes `primaries` and `transfer` to sRGB, tone-mapping PQ and HLG.

    If `is_narrow_range`, black is 16 and the nominal peak is 235.
    """
    is_hdr = is_hdr_transfer(transfer)
    if not (is_hdr or is_narrow_range or primaries in _SRGB_MATRICES):
        return image
    signal_levels = np.interp(np.arange(256), (16, 235), (0, 1)) if is_narrow_range else np.arange(256) / 255
    linear = _linearize_signal(signal_levels, transfer)[np.asarray(image)]
    if primaries in _SRGB_MATRICES:
        linear = np.einsum("ij,yxj->yxi", _SRGB_MATRICES[primaries], linear)
    if is_hdr:
        # Scaling all channels of a pixel equally preserves the hue of a highlight.
        peak = np.maximum(linear.max(axis=2, keepdims=True), _KNEE)
        linear *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    linear = linear.clip(0, 1)
    signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((signal * 255).round().astype(np.uint8))


def _linearize_signal(signal: NDArray[np.floating], transfer: int) -> NDArray[np.floating]:
    """Convert `signal` in [0, 1] to linear light, where 1 is reference white. An unknown `transfer` means sRGB."""
    if transfer == _GAMMA_22:
        return np.asarray(signal**2.2)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return np.asarray(ratio ** (1 / 0.1593017578125) * 10_000 / _REFERENCE_WHITE)
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return np.asarray(scene**1.2 * 1000 / _REFERENCE_WHITE)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
