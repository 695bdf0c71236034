"""Opening, decoding and sampling of videos."""

import os
import struct
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.video_clips import av, make_scene, make_scenes, write_audio, write_clip

# isort: split
from sqlcbir.errors import ImageError
from sqlcbir.imaging.formats import AUDIO_ONLY, UnsupportedImageError
from sqlcbir.imaging.limits import MAX_VIDEO_FRAMES
from sqlcbir.imaging.video.reader import Timeline, VideoReader
from sqlcbir.imaging.video.sampling import plan_times, sample_frames
from sqlcbir.imaging.video.tags import parse_video_tags

BLACK = np.zeros((64, 96, 3), np.uint8)
CONTAINERS = [
    ("mp4", "libx264"),
    ("mkv", "libx264"),
    ("mts", "libx264"),
    ("flv", "libx264"),
    ("webm", "libvpx-vp9"),
    ("avi", "mpeg4"),
    ("mpg", "mpeg2video"),
    ("wmv", "wmv2"),
]


def sample_file(path, interval=None):
    with path.open("rb") as file:
        return list(sample_frames(VideoReader(file), interval))


def measure_error(frame, expected):
    return np.abs(np.asarray(frame.image, float) - expected).mean()


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_each_container_gives_the_right_frame_for_each_time(tmp_path, suffix, codec):
    path = write_clip(tmp_path / f"clip:1.{suffix}", make_scenes(range(3)), codec=codec)
    frames = sample_file(path)
    assert [frame.seconds for frame in frames] == pytest.approx([0, 2, 4], abs=0.11)
    assert all(measure_error(frame, make_scene(seed)) < 15 for seed, frame in enumerate(frames))
    with path.open("rb") as file:
        reader = VideoReader(file)
        assert reader.timeline.duration == pytest.approx(6, abs=0.11)
        frames = list(reader.decode_range(2.5, 2.8))
    # An MPEG program stream has a timestamp only for some frames, and FFmpeg interpolates the others.
    assert [frame.seconds for frame in frames[:3]] == pytest.approx([2.5, 2.6, 2.7], abs=0.06)
    assert frames[-1].seconds <= 2.8
    assert measure_error(frames[0], make_scene(1)) < 15


def test_long_gap_between_key_frames_is_filled(tmp_path):
    frames = sample_file(write_clip(tmp_path / "a.mp4", make_scenes(range(4), 4), key_interval=1000))
    assert [frame.seconds for frame in frames] == pytest.approx([0, 7.1, 10.7, 14.2], abs=0.4)
    assert all(measure_error(frame, make_scene(seed)) < 15 for seed, frame in enumerate(frames))


def test_video_with_intra_refresh_is_decoded_from_its_first_frame(tmp_path):
    def configure(stream):
        stream.codec_context.options = {"x264-params": "scenecut=0:intra-refresh=1", "crf": "14"}

    path = write_clip(tmp_path / "a.mp4", make_scenes(range(3)), configure=configure)
    assert [measure_error(frame, make_scene(seed)) < 15 for seed, frame in enumerate(sample_file(path))] == [True] * 3
    with path.open("rb") as file:
        assert [frame.seconds for frame in VideoReader(file).decode_range(3, 3.1)] == [3, 3.1]


def test_blank_and_repeated_frames_are_dropped(tmp_path):
    frames = [BLACK] * 20 + make_scenes([1, 1, 1, 2]) + [BLACK + 255] * 20
    assert [frame.seconds for frame in sample_file(write_clip(tmp_path / "a.mp4", frames))] == [2, 8]


def test_default_sampling_of_a_busy_video_fits_the_storage_budget(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (15, 64, 96, 3), np.uint8)
    scenes = [np.repeat(np.repeat(pixels, 2, 0), 2, 1) for pixels in noise]
    frames = sample_file(write_clip(tmp_path / "a.mp4", [scene for scene in scenes for _ in range(20)]))
    assert 5 <= len(frames) < 15
    assert frames[-1].seconds >= 24


def test_clip_whose_only_key_frame_is_blank_gives_its_content(tmp_path):
    (frame,) = sample_file(write_clip(tmp_path / "a.mp4", [BLACK] * 5 + make_scenes([1]), key_interval=1000))
    assert measure_error(frame, make_scene(1)) < 15


def test_blank_video_keeps_one_frame(tmp_path):
    assert [frame.seconds for frame in sample_file(write_clip(tmp_path / "a.mp4", [BLACK] * 50))] == [0]


@pytest.mark.parametrize("interval", [0.01, 0.1, 0.5, 2.5])
def test_interval_gives_one_frame_for_each_step(tmp_path, interval):
    frames = sample_file(write_clip(tmp_path / "a.mp4", make_scenes(range(50), 0.1)), interval)
    step = max(interval, 0.1)
    assert [int(frame.seconds / step + 0.001) for frame in frames] == list(range(round(5 / step)))
    assert all(measure_error(frame, make_scene(round(frame.seconds * 10))) < 8 for frame in frames)


@given(st.floats(0, 1e6), st.floats(2, 1e4), st.none() | st.floats(0.001, 100), st.sampled_from([1, 10**7]))
def test_planned_times_are_limited_and_cover_the_video(duration, key_spacing, interval, pixel_count):
    times = plan_times(Timeline(duration, np.arange(0, duration, key_spacing)[:5000].tolist(), pixel_count), interval)
    assert 1 <= len(times) <= MAX_VIDEO_FRAMES
    max_gap = max(interval or 4, 2 * duration / (MAX_VIDEO_FRAMES - 1))
    assert all(0 <= end - start <= max_gap * 1.001 for start, end in pairwise([0, *times, duration]))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, is_mirrored):
    path = write_clip(
        tmp_path / "a.mp4", [make_scene(1)], configure=lambda stream: stream.set_display_rotation(degrees, is_mirrored)
    )
    expected = np.rot90(make_scene(1), degrees // 90)[:, :: -1 if is_mirrored else 1]
    (frame,) = sample_file(path)
    assert frame.full_size == expected.shape[1::-1]
    assert measure_error(frame, expected) < 8


def test_pixels_are_made_square(tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    (frame,) = sample_file(write_clip(tmp_path / "a.mp4", [make_scene(1)], configure=configure))
    assert frame.full_size == frame.image.size == (144, 64)


def write_flat_yuv(path, yuv, **color_codes):
    with av.open(str(path), "w") as container:
        context = (stream := container.add_stream("libx264", 10)).codec_context
        context.width, context.height, context.pix_fmt = 32, 32, "yuv444p"
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(yuv)[:, None, None], (1, 32, 32)), "yuv444p")
        for name, code in color_codes.items():
            setattr(context, name, code)
            setattr(frame, name, code)
        container.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize(
    ("yuv", "color_codes", "expected"),
    [
        ((63, 102, 240), {"colorspace": 1}, (255, 0, 0)),
        ((81, 90, 240), {"colorspace": 6}, (255, 0, 0)),
        ((126, 128, 128), {"colorspace": 10, "color_primaries": 0, "color_trc": 9}, (128, 128, 128)),
        ((40, 128, 128), {"colorspace": 1, "color_range": 2}, (40, 40, 40)),
        # ITU-R BT.2408 puts an 18% gray card at 38% of the HLG signal, which is 26 of 203 cd/m².
        ((99, 128, 128), {"colorspace": 9, "color_primaries": 9, "color_trc": 18}, (100, 100, 100)),
        ((180, 128, 128), {"colorspace": 9, "color_primaries": 9, "color_trc": 18}, (244, 244, 244)),
    ],
)
def test_color_codes_are_applied(tmp_path, yuv, color_codes, expected):
    (frame,) = sample_file(write_flat_yuv(tmp_path / "a.mp4", yuv, **color_codes))
    assert frame.image.getpixel((16, 16)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile {name}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path}\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_refused_without_reading_its_target(tmp_path, monkeypatch, playlist):
    target = write_clip(tmp_path / "private.ts", make_scenes([1]))
    os.utime(target, (1, 1))
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "a.mp4").write_text(playlist.format(name=target.name, path=target))
    with pytest.raises(ImageError, match="holds its own data"):
        sample_file(path)
    assert target.stat().st_atime == 1


def write_reference_movie(path, target):
    """Write a MOV to `path` that has no frame data, and whose alias record names the MOV `target` as their source."""
    content = target.read_bytes()
    movie_start = content.rindex(b"moov") - 4
    movie, name = bytearray(content[movie_start:]), os.fsencode(target).ljust(256, b"\0")
    record = b"alis" + bytes(154) + struct.pack(">hh", 2, len(name)) + name + struct.pack(">hh", -1, 0)
    entry_start, growth = movie.index(b"dref") + 12, len(record) - 8
    movie[entry_start + 4 : entry_start + 12] = record
    for box_type in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref", b"alis":
        offset = movie.index(box_type) - 4
        struct.pack_into(">I", movie, offset, struct.unpack_from(">I", movie, offset)[0] + growth)
    path.write_bytes(content[: content.index(b"mdat") + 4].ljust(movie_start, b"\0") + movie)
    return path


def test_movie_with_external_data_reference_is_refused(tmp_path):
    path = write_reference_movie(tmp_path / "a.mov", write_clip(tmp_path / "private.mov", make_scenes([1])))
    with av.open(str(path), container_options={"enable_drefs": "1", "use_absolute_path": "1"}) as container:
        assert len(list(container.decode(video=0))) == 20
    with pytest.raises(ImageError):
        sample_file(path)


@pytest.mark.parametrize("has_cover", [False, True])
def test_audio_is_not_a_video(tmp_path, has_cover):
    with pytest.raises(UnsupportedImageError) as raised:
        sample_file(write_audio(tmp_path / "a.mp4", has_cover))
    assert raised.value.format_name == AUDIO_ONLY


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("mp4", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"}), ("mkv", {}), ("avi", {}), ("wmv", {})],
)
def test_truncated_video_is_reported(tmp_path, suffix, options):
    path = write_clip(tmp_path / f"a.{suffix}", make_scenes(range(3)), codec="mpeg4", options=options)
    assert len(sample_file(path)) == 3
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(ImageError, match="truncated"):
        sample_file(path)


@pytest.mark.parametrize(("suffix", "codec"), [("mxf", "mpeg2video"), ("ogv", "libvpx")])
def test_truncated_mxf_or_ogg_is_reported(tmp_path, suffix, codec):
    def reset_options(stream):
        stream.codec_context.options = {}

    options = {"strict": "unofficial"}  # For the frame rate in MXF.
    path = write_clip(
        tmp_path / f"a.{suffix}", make_scenes(range(3)), codec=codec, options=options, configure=reset_options
    )
    assert sample_file(path)[-1].seconds >= 4
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(ImageError, match="truncated"):
        sample_file(path)


@pytest.mark.parametrize(("suffix", "packet_size"), [("ts", 188), ("m2ts", 192), ("mpg", 2048), ("vob", 2048)])
def test_mpeg_stream_is_truncated_only_if_it_ends_within_a_packet(tmp_path, suffix, packet_size):
    path = write_clip(tmp_path / f"a.{suffix}", make_scenes(range(3)), codec="mpeg2video")
    content = path.read_bytes()
    prefix = content[: len(content) * 2 // 3 // packet_size * packet_size]
    for intact_content in prefix, content + bytes(100):
        path.write_bytes(intact_content)
        assert sample_file(path)
    for extra_byte_count in 9, 100, packet_size - 1:
        path.write_bytes(content[: len(prefix) + extra_byte_count])
        with pytest.raises(ImageError, match="truncated"):
            sample_file(path)


@pytest.mark.parametrize("content", [b"", b"text", b"\xff\xd8\xff\xe0" * 50, b"\0\0\0\x10ftypheic\0\0\0\0"])
def test_other_content_is_refused(tmp_path, content):
    (path := tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(ImageError):
        sample_file(path)


def test_apple_tags_give_the_local_time_and_place():
    metadata = parse_video_tags(
        {
            "creation_time": "2024-04-13T17:03:00.000000Z",
            "com.apple.quicktime.creationdate": "2024-04-13T19:03:00+0200",
            "com.apple.quicktime.location.ISO6709": "+47.3764-008.5446+433.724/",
            "com.apple.quicktime.make": "Apple",
        }
    )
    assert (metadata.captured_at, metadata.utc_offset, metadata.make) == ("2024-04-13 19:03:00", "+02:00", "Apple")
    assert (metadata.latitude, metadata.longitude, metadata.altitude) == (47.3764, -8.5446, 433.724)


def test_generic_tags_give_utc_and_ignore_placeholders():
    metadata = parse_video_tags({"creation_time": "2024-04-13T17:03:00.000000Z", "location": "+00.0000+000.0000/"})
    assert (metadata.captured_at, metadata.utc_offset, metadata.latitude) == ("2024-04-13 17:03:00", "+00:00", None)
    assert parse_video_tags({"creation_time": "1970-01-01T00:00:00.000000Z"}).captured_at is None
