"""Measures the speed of a video ingest, the storage of its frames, and how often `lookup` names the right video.

    python -m benchmarks.video DATA [--copies N] [--queries N]

DATA has the directories video/, camera/ and wang/. The phone clips are those of at least 1080 pixels a side. The pans
are generated from camera photos, as a worst case: detailed scenes that never stand still.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import apsw
import av
import numpy as np
from PIL import Image, ImageDraw

import sqlcbir
from benchmarks.support import timing
from sqlcbir.imaging.video.reader import VideoReader

PAN_COUNT, PAN_SECONDS, PAN_RATE = 4, 30, 5


def write_pan(path, photo):
    """Encode a pan across `photo` at a tenth of the frame's width a second, with a key frame every second."""
    scene = np.asarray(photo.convert("RGB").resize((2560, 1920)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", PAN_RATE, {"preset": "ultrafast", "g": str(PAN_RATE)})
        stream.codec_context.width, stream.codec_context.height = 640, 360
        for index in range(PAN_SECONDS * PAN_RATE):
            left, top = 64 * index // PAN_RATE, 600 + 10 * index // PAN_RATE
            frame = av.VideoFrame.from_ndarray(scene[top : top + 360, left : left + 640].copy(), "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, PAN_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_frame(path, fraction):
    """Return the frame at `fraction` of the duration of the video at `path`."""
    with open(path, "rb") as file:
        reader = VideoReader(file)
        return next(reader.decode_samples([fraction * (reader.timeline.duration - 0.3)], 1280)).image


def make_screenshot(frame):
    """Return a page with a title bar and lines of text, in which `frame` is playing."""
    page, player = Image.new("RGB", (1440, 900), "white"), frame.copy()
    player.thumbnail((900, 640))
    page.paste(player, (60, 110))
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1440, 60), "#30343a")
    for line in range(22):
        draw.text((1000, 110 + 30 * line), f"Related video {line * 37}, {line + 3} days ago", "black", font_size=18)
    return page


def measure_speed(clips, copy_count, directory):
    (copies := directory / "phone").mkdir()
    paths = [shutil.copy(clip, copies / f"{index}-{clip.name}") for index in range(copy_count) for clip in clips]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    def run_ingest():
        database = timing.remove_file(directory / "speed.db")
        timing.run_command(*timing.SQLCBIR_COMMAND, "ingest", database, copies, "--video", "--workers", 1)

    def run_ffmpeg():
        for path in paths:
            options = ["-an", "-vf", "fps=1,scale=384:-2", "-f", "null", "-"]
            timing.run_command("ffmpeg", "-nostdin", "-threads", 1, "-filter_threads", 1, "-i", path, *options)

    def time_both_clocks(operation):
        start = time.perf_counter()
        return timing.time_call(operation, timing.get_cpu_time), time.perf_counter() - start

    run_ingest()  # Compiles the kernels.
    timing.print_heading(f"Ingest of {len(paths)} phone clips, with start-up", *timing.COMPARISON_COLUMNS)
    for clock, seconds, ffmpeg_seconds in zip(
        ("CPU time", "wall time"), time_both_clocks(run_ingest), time_both_clocks(run_ffmpeg), strict=True
    ):
        timing.print_comparison(clock, seconds, "ffmpeg", ffmpeg_seconds, min_speedup=8)


def measure_storage(label, paths, directory):
    """Print the growth of a database by `paths`, with the unused space in its pages."""
    with closing(apsw.Connection(str(timing.remove_file(directory / "size.db")))) as connection:
        collection = sqlcbir.Collection(connection)
        (empty := directory / "empty").mkdir(exist_ok=True)
        collection.ingest(empty)
        empty_page_count = connection.pragma("page_count")
        frame_count = collection.ingest(*paths, video=True).frames
        kilobytes = (connection.pragma("page_count") - empty_page_count) * connection.pragma("page_size") / 1000
        minutes = connection.execute("SELECT sum(duration) / 60 FROM cbir_videos").get
    timing.print_row(label, f"{minutes:.1f}", f"{frame_count / minutes:.0f}", f"{kilobytes / minutes:.0f}")


def measure_lookup(groups, photos, query_count, directory):
    timing.print_heading("The right video is first", "videos", "plain (0.95)", "in a screenshot (0.85)")
    with closing(apsw.Connection(str(directory / "lookup.db"))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(*photos, *(path for paths in groups.values() for path in paths), video=True)
        sql = "SELECT image_id, path FROM cbir_frames JOIN cbir_videos ON id = video_id"
        names = {image_id: os.path.basename(path) for image_id, path in connection.execute(sql)}
        for label, paths in groups.items():
            hit_counts, random = np.zeros(2, int), np.random.default_rng(0)
            for path in paths * query_count:
                frame = read_frame(path, random.random())
                results = collection.lookup(frame), collection.lookup(make_screenshot(frame))
                hit_counts += [bool(result) and names.get(result[0].id) == path.name for result in results]
            timing.print_row(label, *(f"{count} of {len(paths) * query_count}" for count in hit_counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--copies", type=int, default=4, help="copies of each phone clip to time; 0 skips this")
    parser.add_argument("--queries", type=int, default=4, help="frames to look up in each video; 0 skips this")
    arguments = parser.parse_args()
    clips = sorted((arguments.data / "video").iterdir())
    phone_clips = [clip for clip in clips if max(read_frame(clip, 0).size) > 1080]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        photos = sorted((arguments.data / "camera").rglob("*.[jJ][pP][gG]"), key=os.path.getsize)[-PAN_COUNT:]
        pans = [directory / f"pan-{index}.mp4" for index in range(PAN_COUNT)]
        for pan, photo in zip(pans, photos, strict=True):
            write_pan(pan, Image.open(photo))
        timing.print_heading("Storage", "videos", "minutes", "frames a minute", "KB a minute (at most 300)")
        for label, paths in {"all clips": clips, "phone clips": phone_clips, "pans": pans}.items():
            measure_storage(label, paths, directory)
        if arguments.queries:
            distractors = sorted((arguments.data / "wang").rglob("*.jpg"))[::4]
            # `lookup` matches no image of one flat color.
            detailed_clips = [clip for clip in clips if np.asarray(read_frame(clip, 0).convert("L")).std() > 1]
            measure_lookup(
                {"clips with detail": detailed_clips, "pans": pans}, distractors, arguments.queries, directory
            )
        if arguments.copies:
            measure_speed(phone_clips, arguments.copies, directory)


if __name__ == "__main__":
    main()
