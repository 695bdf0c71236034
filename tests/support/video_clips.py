"""Encodes tiny videos. Importing this module skips the test module if PyAV is missing."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av", reason="The extra `video` is not installed.")

FRAME_RATE = 10
_CODEC_OPTIONS = {"libx264": {"x264-params": "scenecut=0", "crf": "14"}, "libvpx-vp9": {}}


def make_scene(seed, size=(96, 64)):
    """Return a smooth RGB image that is unrelated to that of another `seed`."""
    cells = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC))


def make_scenes(seeds, seconds_each=2):
    """Return the frames of a video that shows each scene of `seeds` for `seconds_each` seconds."""
    return [frame for seed in seeds for frame in [make_scene(seed)] * int(seconds_each * FRAME_RATE)]


def write_clip(path, frames, *, codec="libx264", key_interval=FRAME_RATE, tags=None, configure=None, options=None):
    """Encode the RGB arrays `frames` to `path`, and return `path`. `configure` receives the stream beforehand."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", container_options=options) as container:
        container.metadata.update(tags or {})
        codec_options = _CODEC_OPTIONS.get(codec, {"qmin": "2", "qmax": "4"})
        stream = container.add_stream(codec, FRAME_RATE, codec_options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.gop_size, context.thread_count = "yuv420p", key_interval, 1
        if configure:
            configure(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_audio(path, has_cover=False):
    """Write a short silence to `path`, with cover art if `has_cover` is true, and return `path`."""
    with av.open(str(path), "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        if has_cover:
            cover = container.add_stream("png")
            cover.codec_context.width, cover.codec_context.height, cover.codec_context.pix_fmt = 96, 64, "rgb24"
            cover.disposition = av.stream.Disposition.attached_pic
            container.mux(cover.encode(av.VideoFrame.from_ndarray(make_scene(0), "rgb24")) + cover.encode())
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        samples.sample_rate = 8000
        container.mux(audio.encode(samples) + audio.encode())
    return path
