"""Times `sqlcbir ingest --metadata` on stored images against one ExifTool run that reads the same tags.

    python -m benchmarks.metadata_backfill DATA [--size 10000]

The files have the metadata segments of the JPEGs in DATA/camera and DATA/metadata, and tiny distinct pixels, so that
the first ingest is quick. Neither program reads the pixels of a JPEG.
"""

import io
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    get_cpu_time,
    print_comparison,
    print_heading,
    run_command,
    time_call,
)
from sqlcbir.imaging.codecs.jpeg import iter_segments

_METADATA_MARKERS = (0xE1, 0xED)  # APP1 has EXIF and XMP, and APP13 has IPTC.
_TAGS = """Make Model LensModel Lens FocalLength FocalLengthIn35mmFormat FNumber ExposureTime ISO OffsetTimeOriginal
    DateTimeOriginal CreateDate GPSLatitude GPSLongitude GPSAltitude Rating Title ObjectName Description
    ImageDescription Caption-Abstract Creator Artist By-line City State Province-State Country Subject Keywords
    RegionName PersonInImage"""


def _write_photos(data_directory, directory, file_count):
    headers = []
    for path in sorted([*data_directory.glob("camera/*.jpg"), *data_directory.glob("metadata/**/*.jpg")]):
        content = path.read_bytes()
        segments = iter_segments(content, 2)
        headers.append(
            b"".join(content[start - 4 : end] for marker, start, end, _ in segments if marker in _METADATA_MARKERS)
        )
    random = np.random.default_rng(0)
    for index, header in enumerate(islice(cycle(filter(None, headers)), file_count)):
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
        path = directory / str(index // 200) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg.getvalue()[:2] + header + jpeg.getvalue()[2:])


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--size", default=10_000, help="The number of files.")
def main(data, size):
    with tempfile.TemporaryDirectory() as temp_directory:
        photos, database = Path(temp_directory, "photos"), Path(temp_directory, "photos.db")
        _write_photos(data, photos, size)
        ingest = [*SQLCBIR_COMMAND, "ingest", database, photos, "--no-lookup"]
        run_command(*ingest, "--no-metadata")
        # -fast2 skips the maker notes and the trailers, which sqlcbir does not read either.
        exiftool = [
            shutil.which("exiftool"),
            "-json",
            "-n",
            "-fast2",
            "-r",
            *(f"-{tag}" for tag in _TAGS.split()),
            photos,
        ]
        times = []
        for command in [*ingest, "--metadata"], exiftool:
            start_cpu_time = get_cpu_time()
            wall_time = time_call(lambda command=command: run_command(*command))
            times.append((wall_time, get_cpu_time() - start_cpu_time))
    print_heading(f"Metadata backfill of {size:,} files, whole processes", *COMPARISON_COLUMNS)
    for label, seconds, baseline_seconds in zip(("wall time", "CPU time"), *times, strict=True):
        print_comparison(label, seconds, "ExifTool", baseline_seconds, min_speedup=4)


if __name__ == "__main__":
    main()
