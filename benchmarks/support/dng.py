"""Builds synthetic DNG files, because no suitably licensed camera RAW file with a preview is available."""

import io
import struct

import numpy as np

_BYTE, _ASCII, _SHORT, _LONG = 1, 2, 3, 4


def build_dng(raw_image, preview, orientation=1, quality=90):
    """Return a DNG file with a JPEG of `preview`, and `raw_image` as a linear 16-bit RGGB Bayer mosaic."""
    linear_rgb = (np.asarray(raw_image) / 255) ** 2.2 * 65535
    sensor = linear_rgb[..., 1].copy()
    sensor[::2, ::2], sensor[1::2, 1::2] = linear_rgb[::2, ::2, 0], linear_rgb[1::2, 1::2, 2]
    preview.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
    file = bytearray(8)

    def append_aligned(data):
        file.extend(bytes(len(file) % 2) + data)
        return len(file) - len(data)

    def append_ifd(image, data, tags):
        tags |= {256: (_LONG, image.width), 257: (_LONG, image.height), 278: (_LONG, image.height)}
        tags |= {273: (_LONG, append_aligned(data)), 279: (_LONG, len(data))}
        entries = b""
        for tag, (field_type, *values) in sorted(tags.items()):
            packed = struct.pack(f"<{len(values)}{'BBHI'[field_type - 1]}", *values)
            field = packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack("<I", append_aligned(packed))
            entries += struct.pack("<HHI", tag, field_type, len(values)) + field
        return append_aligned(struct.pack("<H", len(tags)) + entries + bytes(4))

    raw_tags = {254: (_LONG, 0), 258: (_SHORT, 16), 259: (_SHORT, 1), 262: (_SHORT, 32803), 277: (_SHORT, 1)}
    raw_tags |= {33421: (_SHORT, 2, 2), 33422: (_BYTE, 0, 1, 1, 2)}
    preview_tags = {254: (_LONG, 1), 258: (_SHORT, 8, 8, 8), 259: (_SHORT, 7), 262: (_SHORT, 6), 277: (_SHORT, 3)}
    preview_tags |= {274: (_SHORT, orientation), 306: (_ASCII, *b"2021:02:03 04:05:06\0"), 50706: (_BYTE, 1, 4, 0, 0)}
    preview_tags |= {330: (_LONG, append_ifd(raw_image, sensor.astype("<u2").tobytes(), raw_tags))}
    file[:8] = b"II*\0" + struct.pack("<I", append_ifd(preview, jpeg.getvalue(), preview_tags))
    return bytes(file)
