"""The only code that opens a video. FFmpeg gets a file object, and can open no other file and no connection."""

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer

from sqlcbir.errors import ImageError
from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content

# The demuxers of containers that hold their own data. Playlists and manifests, such as concat and HLS, are absent.
_ALLOWED_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,mxf,ogg"
# Above 11K video. A decoder holds up to 16 frames.
MAX_FRAME_PIXELS = 8192 * 8192
_EBML_SIGNATURE, _SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_SIGNATURE, _ASF_FILE_PROPERTIES_ID = b"\x30\x26\xb2\x75", bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# The size of a transport stream's packets, and the offset of their sync byte. M2TS prefixes each with a timecode.
_TRANSPORT_PACKET_LAYOUTS, _SYNC_BYTE = ((188, 0), (192, 4), (204, 0)), b"G"
_START_CODE, _PACK_START_CODE, _PROGRAM_END_CODE = b"\0\0\1", b"\0\0\1\xba", b"\0\0\1\xb9"
_MXF_SIGNATURE, _OGG_SIGNATURE = b"\x06\x0e\x2b\x34", b"OggS\0"
_TAIL_BYTES = 1 << 18

TRUNCATED_MESSAGE = "The video is truncated. Copy it again from its source."


@contextmanager
def open_container(file: BinaryIO) -> Iterator[InputContainer]:
    """Open the seekable `file` from its start. FFmpeg's errors, also those in the block, become `ImageError`."""
    file.seek(0)
    # HEIC, AVIF and CR3 use the container of MP4.
    if (image_format := detect_format_from_content(file.read(SIGNATURE_BYTES))) in ("HEIC", "AVIF", "RAW"):
        raise ImageError(f"It is an image of the type {image_format}, not a video. Correct its extension.")
    if _read_declared_size(file) > file.seek(0, os.SEEK_END):
        raise ImageError(TRUNCATED_MESSAGE)
    file.seek(0)
    try:
        with av.open(
            file,
            "r",
            options={"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"},
            container_options={"format_whitelist": _ALLOWED_DEMUXERS, "protocol_whitelist": "none"},
            io_open=_refuse_external_file,
        ) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        # A damaged header can make FFmpeg seek `file` to an invalid offset. Other errors of `file` are read errors.
        if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
            raise
        raise ImageError(
            "It is damaged, or is not in a container that holds its own data, such as MP4, MOV, Matroska or AVI."
        ) from error


def _refuse_external_file(url: str, flags: int, options: dict[str, str]) -> None:
    raise ImageError("It refers to another file, which is not read. Export it as a self-contained video.")


def _read_declared_size(file: BinaryIO) -> int:
    """Return the least size that the headers in `file` imply, which FFmpeg ignores."""
    file.seek(0)
    header = file.read(8)
    if header.startswith(_PACK_START_CODE):
        return _find_program_stream_end(file)
    if header.startswith(_OGG_SIGNATURE):
        tail_offset, page = _read_last_unit(file, _OGG_SIGNATURE)
        # A page has a header of 27 bytes, which ends with the number of segments, and then the size of each.
        segment_count = int.from_bytes(page[26:27])
        return tail_offset + 27 + segment_count + sum(page[27 : 27 + segment_count]) if page else 0
    if header.startswith(_MXF_SIGNATURE):
        # The header partition has a key of 16 bytes and a BER length. Its sixth field is the footer's offset, or 0.
        partition = file.read(64)[8:].ljust(64, b"\0")
        start = 25 + (partition[0] & 0x7F if partition[0] & 0x80 else 0)
        return int.from_bytes(partition[start : start + 8])
    if size := _find_transport_stream_end(file):
        return size
    file.seek(len(header))
    if header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        return 0 if size == 0xFFFFFFFF else size
    if header.startswith(_ASF_SIGNATURE):
        # The object has its own size, a file id, the file's size, five more values, and flags. Flag 1 is a broadcast.
        properties = file.read(1 << 16).partition(_ASF_FILE_PROPERTIES_ID)[2]
        return 0 if int.from_bytes(properties[72:73]) & 1 else int.from_bytes(properties[24:32], "little")
    if header.startswith(_EBML_SIGNATURE):
        file.seek(len(_EBML_SIGNATURE))
        file.seek(min(_read_ebml_size(file), 4096), os.SEEK_CUR)
        return _read_ebml_size(file) + file.tell() if file.read(4) == _SEGMENT_ID else 0
    # Only the standard boxes count, because cameras append trailers that are not boxes.
    end = 0
    while header[4:] in (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"uuid", b"sidx"):
        size = int.from_bytes(header[:4])
        size = int.from_bytes(file.read(8)) if size == 1 else size
        end += size
        if size < 8 or end >= file.seek(0, os.SEEK_END):
            break
        file.seek(end)
        header = file.read(8)
    return end


def _find_transport_stream_end(file: BinaryIO) -> int:
    """Return the offset at which the last packet of `file` should end, or 0 unless it ends in MPEG-TS packets."""
    for packet_size, sync_offset in _TRANSPORT_PACKET_LAYOUTS:
        end = math.ceil(file.seek(0, os.SEEK_END) / packet_size) * packet_size
        file.seek(max(end - 9 * packet_size, 0))
        if file.read(9 * packet_size)[sync_offset::packet_size] == 9 * _SYNC_BYTE:
            return end
    return 0


def _find_program_stream_end(file: BinaryIO) -> int:
    """Return the offset at which the last packet of the MPEG-PS `file` should end."""
    tail_offset, tail = _read_last_unit(file, _PACK_START_CODE)
    if not tail:
        return 0
    # The pack header of MPEG-2 has 14 bytes and some stuffing, and that of MPEG-1 has 12.
    header = tail[:14].ljust(14, b"\0")
    offset = 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
    while tail.startswith(_START_CODE, offset) and not tail.startswith(_PROGRAM_END_CODE, offset):
        offset += 6 + int.from_bytes(tail[offset + 4 : offset + 6])
    return tail_offset + offset


def _read_last_unit(file: BinaryIO, signature: bytes) -> tuple[int, bytes]:
    """Return the offset of the last `signature` near the end of `file` and the bytes from there, or else (0, b"")."""
    tail_offset = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    tail = file.read()
    return (tail_offset + index, tail[index:]) if (index := tail.rfind(signature)) >= 0 else (0, b"")


def _read_ebml_size(file: BinaryIO) -> int:
    """Read a variable-length size. Return 0 for the value "unknown", which live recordings have."""
    first_byte = file.read(1) or b"\x80"
    length = 9 - first_byte[0].bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(first_byte + file.read(length - 1)) & mask
    return 0 if size == mask else size
