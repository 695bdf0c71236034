"""Measures how well `lookup` and `duplicates` match videos. It needs ffmpeg.

    python -m benchmarks.video_matching DATA [--seed N] [--queries N] [--variants N] [--rivals N] [--cache DIRECTORY]

DATA has the directories video/ and wang/. ffmpeg extracts the queries and makes the copies. The thresholds were chosen
with the seeds 0 and 2.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support import timing
from benchmarks.video import make_screenshot
from sqlcbir.imaging.video.reader import VideoReader

PHOTO_COUNT = 300
ENCODERS = [
    (".mp4", "-c:v libx264 -preset veryfast -crf 28"),
    (".mkv", "-c:v libx265 -preset ultrafast -crf 28 -x265-params log-level=none"),
    (".webm", "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -crf 36 -b:v 0"),
    (".avi", "-c:v mpeg4 -q:v 6"),
]
# A frame is of a moving scene if the frames this many seconds before and after it differ by this many levels somewhere.
MOTION_SECONDS, MOTION_LEVELS = 1.0, 12


def run_ffmpeg(output, *arguments):
    """Write `output` unless it exists, and return it."""
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *map(str, arguments), output], check=True)
    return output


def read_duration(path):
    with open(path, "rb") as file:
        return VideoReader(file).timeline.duration


def extract_frame(clip, seconds, directory):
    """Return the frame at `seconds`. ffmpeg does not tone-map it, as many players do not."""
    path = directory / f"frames/{clip.stem}-{seconds:.3f}.png"
    scale = "scale='min(1280,iw)':'min(1280,ih)':force_original_aspect_ratio=decrease"
    return Image.open(run_ffmpeg(path, "-ss", seconds, "-i", clip, "-vf", scale, "-frames:v", 1)).convert("RGB")


def is_moving(clip, seconds, duration, directory):
    times = [
        time for time in (seconds, seconds - MOTION_SECONDS, seconds + MOTION_SECONDS) if 0 <= time < duration - 0.2
    ]
    grid, *others = (
        np.asarray(extract_frame(clip, time, directory).convert("F").resize((32, 32), Image.Resampling.BOX))
        for time in times
    )
    return all(np.abs(grid - other).max() > MOTION_LEVELS for other in others)


def measure_lookup(clips, photos, query_count, random, directory):
    counts = Counter()
    with closing(apsw.Connection(str(directory / "lookup.db"))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(*photos, *clips, video=True)
        for clip, duration in zip(clips, map(read_duration, clips), strict=True):
            others = {"where": "path NOT LIKE ?", "params": [f"%/{clip.name}#%"]}
            for seconds in random.uniform(0, duration - 0.25, query_count).round(3).tolist():
                frame = extract_frame(clip, seconds, directory)
                for label, query in {"plain": frame, "screenshot": make_screenshot(frame)}.items():
                    found = [match for match in collection.lookup(query) if match.kind != "shot"]
                    names = [os.path.basename(match.video or match.path) for match in found]
                    outcomes = {
                        "right video": names[:1] == [clip.name],
                        "no other video": set(names) <= {clip.name},
                        "nothing if its video is absent": not collection.lookup(query, **others).has_photo,
                    }
                    if is_moving(clip, seconds, duration, directory):
                        outcomes["time"] = outcomes["right video"] and abs(found[0].seconds - seconds) <= 1
                    for name, is_correct in outcomes.items():
                        counts.update([(label, name, is_correct)])
                        if not is_correct:
                            print(f"Failed: {label}, {name}: {clip.name} at {seconds}", [m.location for m in found])
    timing.print_heading("Lookup of random frames", "measure", "plain", "in a screenshot")
    for name in "right video", "time", "no other video", "nothing if its video is absent":
        totals = [(counts[label, name, True], counts[label, name, False]) for label in ("plain", "screenshot")]
        timing.print_row(name, *(f"{hits} of {hits + misses}" for hits, misses in totals))


def make_variant(clip, is_trim, random, directory):
    """Encode `clip`, or from 40% to 70% of it, with a random codec, size and frame rate."""
    duration, (suffix, codec_options) = read_duration(clip), ENCODERS[random.integers(len(ENCODERS))]
    side, rate = random.choice([320, 480, 640]), random.choice([12, 15, 24, 25, 30])
    length = round(duration * random.uniform(0.4, 0.7), 2)
    start = round(random.uniform(0, duration - length), 2)
    name = f"{clip.stem}-{side}-{rate}" + f"-from-{start}" * is_trim + suffix
    filters = f"fps={rate},scale={side}:{side}:force_original_aspect_ratio=decrease:force_divisible_by=2"
    trim_options = ["-ss", start, "-t", length] * is_trim
    return run_ffmpeg(directory / name, *trim_options, "-i", clip, "-an", "-vf", filters, *codec_options.split())


def make_rivals(clips, directory):
    """Return clips that match nothing: disjoint parts of the long clips, which fade in, and noisy stills."""
    rivals, options = [], ["-an", "-preset", "veryfast"]
    for clip in (clip for clip in clips if read_duration(clip) > 20):
        for index in range(6):
            path = directory / f"rivals/{clip.stem}-part-{index}.mp4"
            rivals.append(run_ffmpeg(path, "-ss", 4 * index, "-t", 3, "-i", clip, "-vf", "fade=in:d=1", *options))
        for seed, fade in enumerate(["", "", ",fade=in:d=1", ",fade=in:d=1"]):
            filters = f"trim=end_frame=1,tpad=stop_mode=clone:stop_duration=3,noise=alls=6:allf=t:all_seed={seed}{fade}"
            rivals.append(
                run_ffmpeg(directory / f"rivals/{clip.stem}-still-{seed}.mp4", "-i", clip, "-vf", filters, *options)
            )
    return rivals


def measure_rival_lookup(clips, query_count, random, directory):
    """Look up moving frames from after the parts that `make_rivals` takes, among those parts."""
    claims = []
    with closing(apsw.Connection(str(directory / "rival-lookup.db"))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(*make_rivals(clips, directory), video=True)
        for clip, duration in zip(clips, map(read_duration, clips), strict=True):
            for seconds in random.uniform(24, duration - 0.25, query_count).round(3).tolist() if duration > 25 else ():
                if is_moving(clip, seconds, duration, directory):
                    is_claimed = collection.lookup(extract_frame(clip, seconds, directory)).has_photo
                    claims.append(f"{clip.name} at {seconds}" * is_claimed)
    timing.print_heading("Lookup of other moments from a stored camera", "queries", "claimed")
    timing.print_row(len(claims), list(filter(None, claims)))


def find_groups(paths, database, kind):
    """Return each group as a dict from the file name to its member."""
    with closing(apsw.Connection(str(database))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(*paths, video=True)
        return [{Path(member.path).name: member for member in group} for group in collection.duplicates(kind=kind)]


def measure_duplicates(clips, variant_count, seed, directory):
    random, sources, kinds = np.random.default_rng(seed), {clip: clip for clip in clips}, {}
    for clip, kind, _ in itertools.product(clips, ("copy", "edit"), range(variant_count)):
        variant = make_variant(clip, kind == "edit", random, directory / "variants")
        sources[variant], kinds[variant] = clip, kind
    source_names = {path.name: source.name for path, source in sources.items()}
    timing.print_heading("Duplicates", "measure", "result")
    false_count = 0
    for kind, label in ("copy", "re-encodes found"), ("edit", "trims found"):
        groups = find_groups(sources, directory / f"variants-{seed}-{variant_count}.db", kind)
        variants = [variant for variant in kinds if kinds[variant] == kind]
        missed = [
            variant.name
            for variant in variants
            if not any({variant.name, sources[variant].name} <= group.keys() for group in groups)
        ]
        timing.print_row(label, f"{len(variants) - len(missed)} of {len(variants)} {' '.join(missed)}")
        false_count += sum(len({source_names[name] for name in group}) - 1 for group in groups)
    timing.print_row("groups that join two sources", false_count)
    rivals = make_rivals(clips, directory)
    groups = find_groups(rivals, directory / "rivals.db", "edit")
    timing.print_row(f"false groups of {len(rivals)} clips with one camera or fade", [list(group) for group in groups])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--queries", type=int, default=5, help="frames to look up in each video; 0 skips this")
    parser.add_argument("--variants", type=int, default=2, help="re-encodes, and trims, of each video; 0 skips this")
    parser.add_argument("--rivals", type=int, default=6, help="unstored frames of each long video; 0 skips this")
    parser.add_argument("--cache", type=Path, help="keeps the generated files for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = arguments.cache or Path(name)
        all_clips = sorted((arguments.data / "video").iterdir())
        # Neither command matches a video of one flat color by its pixels.
        clips = [clip for clip in all_clips if np.asarray(extract_frame(clip, 1, directory).convert("L")).std() > 1]
        print(f"Clips with detail: {len(clips)} of {len(all_clips)}.")
        if arguments.queries:
            photos = sorted((arguments.data / "wang").rglob("*.jpg"))[::3][:PHOTO_COUNT]
            measure_lookup(clips, photos, arguments.queries, np.random.default_rng(arguments.seed), directory)
        if arguments.rivals:
            measure_rival_lookup(clips, arguments.rivals, np.random.default_rng(arguments.seed), directory)
        if arguments.variants:
            measure_duplicates(clips, arguments.variants, arguments.seed, directory)


if __name__ == "__main__":
    main()
