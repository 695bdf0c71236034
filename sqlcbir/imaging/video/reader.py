"""Decodes the frames of a video to upright sRGB images with square pixels."""

import math
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image

from sqlcbir.errors import ImageError
from sqlcbir.imaging.color.cicp import convert_cicp_to_srgb
from sqlcbir.imaging.formats import AUDIO_ONLY, UnsupportedImageError
from sqlcbir.imaging.video.container import MAX_FRAME_PIXELS, TRUNCATED_MESSAGE, open_container

# The side of a thumbnail.
DEFAULT_FRAME_SIDE = 384
# Times are rounded to milliseconds, so they are compared with this tolerance.
_TIME_TOLERANCE = 0.001
# Just under the spacing of a camera's key frames.
_MIN_KEY_FRAME_SPACING = 0.9
_MAX_PIXEL_ASPECT_RATIO = 8
# In seconds before the requested time.
_SEEK_MARGINS = (0, 3, 20)
# H.273 codes. The scaler rejects other matrices, and some transfer functions although it does not apply them.
_UNSPECIFIED_CODE, _SUPPORTED_MATRICES = 2, (0, 1, 4, 5, 6, 7, 9)

type _Packet = av.Packet[av.VideoStream]


class DecodedFrame(NamedTuple):
    """A frame's time from the start of its video, its RGB image, and its upright (width, height) at full size."""

    seconds: float
    image: Image.Image
    full_size: tuple[int, int]


class Timeline(NamedTuple):
    """The seconds until the end of the last frame, and the ascending times of key frames at least 0.9 s apart."""

    duration: float
    key_frame_times: list[float]
    pixel_count: int  # Of one frame.


class VideoReader:
    """Reads the main video stream of the seekable `file`, on one thread. Use one of its iterators at a time.

    Methods raise `ImageError` for a damaged or truncated file, and `UnsupportedImageError` with `AUDIO_ONLY` if there
    is no video stream. `on_progress` is called whenever reading has advanced in the file.
    """

    def __init__(self, file: BinaryIO, on_progress: Callable[[], None] = lambda: None) -> None:
        self._file, self._on_progress = file, on_progress
        self._reformatter = VideoReformatter()

    def read_tags(self) -> dict[str, str]:
        """Return the container's metadata. See `parse_video_tags`."""
        with open_container(self._file) as container:
            return dict(container.metadata)

    @cached_property
    def timeline(self) -> Timeline:
        """The timeline from the timestamps of all packets, which are not decoded. Headers often lack or misstate it."""
        duration, key_frame_times = 0.0, list[float]()
        is_cut_off = False
        with self._open_stream() as (container, stream):
            for packet, seconds in self._read_packets(container, stream):
                is_cut_off = packet.is_corrupt
                duration = max(duration, seconds + (packet.duration or 0) * float(stream.time_base))
                if packet.is_keyframe and (
                    not key_frame_times or seconds >= key_frame_times[-1] + _MIN_KEY_FRAME_SPACING
                ):
                    key_frame_times.append(seconds)
            # Cameras and discs split an MPEG stream after any of its packets, which may be within a frame.
            if is_cut_off and container.format.name not in ("mpeg", "mpegts"):
                raise ImageError(TRUNCATED_MESSAGE)
            return Timeline(
                round(duration, 3), key_frame_times, stream.codec_context.width * stream.codec_context.height
            )

    def decode_range(
        self, start: float = 0, end: float = math.inf, max_side: int = DEFAULT_FRAME_SIDE
    ) -> Iterator[DecodedFrame]:
        """Yield every frame from `start` to `end` seconds in order, scaled down to at most `max_side` pixels a side."""
        # A seek may land too late: an MPEG stream has no index, and intra refresh has no complete key frames.
        for seek_time in [start - margin for margin in _SEEK_MARGINS if margin < start] + [0]:
            is_first_frame = True
            with self._open_stream() as (container, stream):
                for frame, seconds in self._decode_from(container, stream, seek_time):
                    if is_first_frame and seek_time and seconds > start + _TIME_TOLERANCE:
                        break
                    is_first_frame = False
                    if seconds > end + _TIME_TOLERANCE:
                        break
                    if seconds >= max(start - _TIME_TOLERANCE, 0):
                        yield self._convert_frame(frame, stream, seconds, max_side)
            if not is_first_frame:
                return

    def decode_samples(self, times: Sequence[float], max_side: int = DEFAULT_FRAME_SIDE) -> Iterator[DecodedFrame]:
        """Yield a frame at or soon after each of the ascending `times`, and before the next time, in order.

        Only the frames that those depend on are decoded, so the time of a key frame in `timeline` costs one frame.
        """
        # If a key frame does not decode on its own, as with intra refresh, the rest is decoded from the first one.
        key_frame_times = self.timeline.key_frame_times
        for is_last_attempt in False, True:
            with self._open_stream() as (container, stream):
                selected_times: dict[int | None, float] = {}
                starts = key_frame_times[:1] if is_last_attempt else key_frame_times
                for packet in self._select_packets(container, stream, times, starts, selected_times):
                    for frame in _decode_packet(stream, packet):
                        if (seconds := selected_times.pop(frame.pts, None)) is not None:
                            times = times[bisect_right(times, seconds + _TIME_TOLERANCE) :]
                            yield self._convert_frame(frame, stream, seconds, max_side)
                    if packet is None:
                        stream.codec_context.flush_buffers()
                        if selected_times:
                            break
            if not selected_times:
                return

    def _decode_from(
        self, container: InputContainer, stream: av.VideoStream, seek_time: float
    ) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with its seconds, from the key frame that a seek to `seek_time` finds."""
        origin = _get_origin(container)
        if seek_time:
            with suppress(av.FFmpegError):
                container.seek(int((origin + seek_time) / float(stream.time_base)), stream=stream)
        for packet in container.demux(stream):
            self._on_progress()
            for frame in _decode_packet(stream, packet):
                yield frame, _to_seconds(frame.best_effort_timestamp, stream, origin)

    def _select_packets(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        times: Sequence[float],
        key_frame_times: Sequence[float],
        selected_times: dict[int | None, float],
    ) -> Iterator[_Packet | None]:
        """Yield the packets to decode for `times`, with None after each run of them, which drains the decoder.

        A run starts at one of `key_frame_times`. `selected_times` receives the seconds of each selected `pts`.
        """

        def find_slot(seconds: float) -> int:
            return bisect_right(times, seconds + _TIME_TOLERANCE) - 1

        # A segment lasts from one key frame to the next, and a slot from one of `times` to the next.
        boundaries = [*key_frame_times, math.inf]
        segment_index, segment_start = 0, 0.0
        filled_slots, pending_slots = {-1}, set[int]()
        for packet, seconds in self._read_packets(container, stream):
            if packet.is_keyframe and seconds == boundaries[segment_index]:
                segment_index, segment_start = segment_index + 1, max(seconds, 0)
                last_slot = find_slot(boundaries[segment_index] - 2 * _TIME_TOLERANCE)
                pending_slots = set(range(find_slot(seconds), last_slot + 1)) - filled_slots
            if not pending_slots:
                continue
            slot = find_slot(seconds)
            is_selected = slot in pending_slots and seconds >= segment_start and not packet.is_discard
            stream.codec_context.skip_frame = "DEFAULT" if is_selected else "NONREF"
            if is_selected:
                selected_times[packet.pts] = seconds
                filled_slots.add(slot)
                pending_slots.remove(slot)
            yield packet
            if not pending_slots:
                yield None
        yield None

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with open_container(self._file) as container:
            streams = [
                stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
            ]
            if not streams and container.streams.audio:
                raise UnsupportedImageError(AUDIO_ONLY, "The file")
            if not streams:
                raise ImageError("It has no video stream.")
            stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
            if not stream.codec_context:
                raise ImageError("FFmpeg has no decoder for its codec. Export it as H.264.")
            if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
                raise ImageError(f"Its frames are over {MAX_FRAME_PIXELS // 10**6} megapixels. Export a smaller copy.")
            stream.codec_context.thread_count = 1
            yield container, stream

    def _read_packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[_Packet, float]]:
        """Yield each packet with its seconds, in decoding order."""
        origin, position = _get_origin(container), -1
        for packet in container.demux(stream):
            if (packet.pos or 0) > position:
                position = packet.pos or 0
                self._on_progress()
            if packet.pts is None:  # AVI has only decoding timestamps.
                packet.pts = packet.dts
            if packet.size:  # An empty packet would end the decoding.
                yield packet, _to_seconds(packet.pts, stream, origin)

    def _convert_frame(
        self, frame: av.VideoFrame, stream: av.VideoStream, seconds: float, max_side: int
    ) -> DecodedFrame:
        aspect_ratio = float(stream.sample_aspect_ratio or 1)
        is_valid_ratio = 1 / _MAX_PIXEL_ASPECT_RATIO <= aspect_ratio <= _MAX_PIXEL_ASPECT_RATIO
        width, height = max(1, round(frame.width * (aspect_ratio if is_valid_ratio else 1))), frame.height
        scale = min(1, max_side / max(width, height))
        primaries, transfer = frame.color_primaries, frame.color_trc
        frame.color_primaries = frame.color_trc = _UNSPECIFIED_CODE
        if frame.colorspace not in _SUPPORTED_MATRICES:
            frame.colorspace = _UNSPECIFIED_CODE
        pixels = self._reformatter.reformat(
            frame, max(1, round(width * scale)), max(1, round(height * scale)), "rgb24", interpolation="AREA", threads=1
        ).to_ndarray()
        image = convert_cicp_to_srgb(Image.fromarray(pixels), primaries, transfer)
        for method in _read_transposes(frame):
            image = image.transpose(method)
            if method == Image.Transpose.TRANSPOSE:
                width, height = height, width
        return DecodedFrame(seconds, image, (width, height))


def _get_origin(container: InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def _to_seconds(timestamp: int | None, stream: av.VideoStream, origin: float) -> float:
    """Return the seconds from `origin` to `timestamp`, or minus infinity if there is no timestamp."""
    # Adding zero turns -0.0 into 0.0.
    return -math.inf if timestamp is None else round(timestamp * float(stream.time_base) - origin, 3) + 0.0


def _decode_packet(stream: av.VideoStream, packet: _Packet | None) -> list[av.VideoFrame]:
    """Return the frames that `packet` completes. A damaged packet is skipped, as players do."""
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return []


def _read_transposes(frame: av.VideoFrame) -> list[Image.Transpose]:
    """Return the steps that apply the display matrix of `frame`, which may rotate and mirror it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # The matrix maps (x, y) to (a·x + c·y, b·x + d·y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    swaps_axes = abs(b) > abs(a)
    steps = {
        Image.Transpose.TRANSPOSE: swaps_axes,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if swaps_axes else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if swaps_axes else d) < 0,
    }
    return [method for method, applies in steps.items() if applies]
