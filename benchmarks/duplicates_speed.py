"""Times `duplicates` in this checkout and in another, on camera files with resized copies and on a corpus of edits.

    python -m benchmarks.duplicates_speed DATA CHECKOUT [--photos 9] [--size 2000]

Each checkout uses a database that it ingested itself. The times exclude the start of the process. The corpus and its
databases are cached.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import click
from PIL import Image, ImageChops, ImageOps

from benchmarks.support.synthetic_corpus import SyntheticCorpus, list_real_photos
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    print_comparison,
    print_heading,
    remove_file,
    run_command,
    time_call,
)

CHECKOUT = Path(__file__).resolve().parent.parent
COPY_SIDES = 1600, 1024, 2048
EDITS_PER_PHOTO = 50  # As in the synthetic corpus of 100,000 images.
# It prints the wall time, the CPU time, the number of groups and the number of spare files of each run.
TIMING_SCRIPT = """
import json, os, sys, time, apsw, sqlcbir
database, kind, run_count = sys.argv[1:]
with (connection := apsw.Connection(database)):  # Within a transaction, the warm-up caches no comparison.
    sqlcbir.Collection(connection).duplicates(kind=kind, where="id <= 2", among="id <= 2")
get_cpu_seconds = lambda: time.process_time() + sum(os.times()[2:4])  # It includes the child processes.
results = []
for _ in range(int(run_count)):
    start = time.perf_counter(), get_cpu_seconds()
    groups = sqlcbir.Collection(connection).duplicates(kind=kind)
    spare_count = sum(member.spare for group in groups for member in group)
    results.append((time.perf_counter() - start[0], get_cpu_seconds() - start[1], len(groups), spare_count))
print(json.dumps(results))
"""


def write_camera_library(data_directory, output_directory, photo_count):
    """Write `photo_count` distinct camera files, each with a resized copy. A photo is reused with a cyclic shift."""
    output_directory.mkdir()
    sources = sorted(data_directory.glob("camera/*.jpg"))
    for index, source in enumerate(islice(cycle(sources), photo_count)):
        original_path = output_directory / f"{index:04}.jpg"
        with Image.open(source) as image:
            if shift := index // len(sources):
                shifted = ImageChops.offset(image, shift * 811, shift * 457)
                shifted.save(original_path, quality=92, exif=image.getexif())
            else:
                source.copy(original_path)
        with Image.open(original_path) as original:
            copy = ImageOps.exif_transpose(original)
        copy.thumbnail((COPY_SIDES[index % len(COPY_SIDES)],) * 2, Image.Resampling.LANCZOS)
        copy.save(output_directory / f"{index:04}-small.jpg", quality=85)


def ensure_edit_directories(data_directory, cache_directory, image_count):
    """Return directories with `image_count` crops of a subset of the photos, generating them if they are missing."""
    corpus_directory = cache_directory / f"edits-{image_count}"
    (source_directory := corpus_directory / "wang" / "sources").mkdir(parents=True, exist_ok=True)
    photos = list_real_photos(data_directory)
    for index, path in enumerate(photos[:: max(1, len(photos) * EDITS_PER_PHOTO // image_count)]):
        shutil.copyfile(path, source_directory / f"{index:04}.jpg")
    return SyntheticCorpus(corpus_directory, corpus_directory).ensure_directories(image_count)


def decode_files(directory):
    for path in directory.iterdir():
        with Image.open(path) as image:
            image.load()


def time_duplicates(checkout, database, directories, kind, run_count):
    """Ingest `directories` into `database` with `checkout`, and return the results of `TIMING_SCRIPT` on a copy."""
    python = "env", f"PYTHONPATH={checkout}{os.pathsep}{checkout / 'datasette_plugins'}", sys.executable, "-P"
    run_command(*python, "-m", "sqlcbir", "ingest", database, *directories)
    database_copy = database.copy(database.with_suffix(".copy"))  # A run stores its comparisons.
    try:
        return json.loads(run_command(*python, "-c", TIMING_SCRIPT, database_copy, kind, run_count).stdout)
    finally:
        remove_file(database_copy)


def compare_camera_files(data_directory, other, photo_count):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "camera")
        write_camera_library(data_directory, library, photo_count)
        decode_seconds = time_call(lambda: decode_files(library), time.process_time)
        first, second = time_duplicates(CHECKOUT, Path(directory, "this.db"), [library], "copy", 2)
        (baseline,) = time_duplicates(other, Path(directory, "other.db"), [library], "copy", 1)
    print_heading(f"{photo_count} camera files and their copies", *COMPARISON_COLUMNS)
    print_comparison("first run, CPU", first[1], "one full decode", decode_seconds, max_time_ratio=1.5)
    print_comparison("first run, CPU", first[1], other.name, baseline[1])
    print_comparison("second run", second[0], "the first", first[0], max_time_ratio=0.1)
    print(f"\nSpare files: {first[3]} in the first run, {second[3]} in the second, and {baseline[3]} in {other.name}.")


def compare_edits(data_directory, other, image_count, cache_directory):
    directories = ensure_edit_directories(data_directory, cache_directory, image_count)
    database, other_database = (directories[0].parents[1] / name for name in ("this.db", f"other-{other.name}.db"))
    first, second = time_duplicates(CHECKOUT, database, directories, "edit", 2)
    (baseline,) = time_duplicates(other, other_database, directories, "edit", 1)
    (plain,) = time_duplicates(CHECKOUT, database, directories, "copy", 1)
    (plain_baseline,) = time_duplicates(other, other_database, directories, "copy", 1)
    print_heading(f"{image_count:,} edits", *COMPARISON_COLUMNS)
    print_comparison("--kind edit", first[0], other.name, baseline[0], min_speedup=3)
    print_comparison("--kind edit, CPU", first[1], other.name, baseline[1])
    print_comparison("--kind edit, second run", second[0], other.name, baseline[0])
    print_comparison("--kind copy", plain[0], other.name, plain_baseline[0])
    print(f"\nGroups: {first[2]} in the first run, {second[2]} in the second, and {baseline[2]} in {other.name}.")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option(
    "--photos", "photo_count", default=9, help="The number of camera files, each with one copy, or 0 to skip them."
)
@click.option(
    "--size", default=2000, help="The number of images for --kind edit: a multiple of 1,000, or 0 to skip it."
)
@click.option("--cache", default=Path(__file__).parent / "cache", help="The cache directory for generated collections.")
def main(data, other, photo_count, size, cache):
    if photo_count:
        compare_camera_files(data, other, photo_count)
    if size:
        compare_edits(data, other, size, Path(cache))


if __name__ == "__main__":
    main()
