"""Measures the fraction of unedited exports that `duplicates` marks as spare. Requires ImageMagick and ffmpeg.

    python -m benchmarks.exports DATA

Each photo in `camera/` and `metadata/` is recompressed, resized and converted, with and without its metadata. A miss is
due to the inventory if the export has an item that the original lacks, and otherwise to the pixels.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import apsw
from PIL import Image, ImageOps, ImageStat

import sqlcbir
from benchmarks.support.labelled_dataset import print_table
from sqlcbir.imaging.full_resolution import load_high_res

SUFFIXES = ("jpg", "png", "webp", "avif", "tif")
MAX_EXPORT_SIDE = 1200
MIN_LUMA_DEVIATION = 2  # Some files in `metadata/` have a uniform placeholder instead of a photo.


def export_with_pillow(source, target, side, preserves_metadata):
    with Image.open(source) as original:
        image = ImageOps.exif_transpose(original)
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    options = {"quality": 85, "speed": 10} if target.suffix in (".jpg", ".webp", ".avif") else {}
    if preserves_metadata:
        options |= {name: image.info[name] for name in ("exif", "xmp", "icc_profile") if name in image.info}
    else:
        image.info = {}
    image.save(target, **options)


def export_with_imagemagick(source, target, side, preserves_metadata):
    options = ["-auto-orient", "-resize", f"{side}x{side}>", *([] if preserves_metadata else ["-strip"])]
    quality = ["-quality", "85"] if target.suffix in (".jpg", ".webp") else []
    subprocess.run(["convert", "-quiet", source, *options, *quality, target], check=True)


def export_with_ffmpeg(source, target, side, preserves_metadata):
    scale = f"scale={side}:{side}:force_original_aspect_ratio=decrease"
    codec = {".jpg": ["-q:v", "3"], ".avif": ["-cpu-used", "8", "-crf", "20"], ".tif": ["-pix_fmt", "rgb24"]}
    options = ["-vf", scale, "-map_metadata", "0" if preserves_metadata else "-1", *codec.get(target.suffix, [])]
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", source, *options, target], check=True)


EXPORTERS = {"Pillow": export_with_pillow, "ImageMagick": export_with_imagemagick, "ffmpeg": export_with_ffmpeg}


def write_exports(source, output_directory):
    """Yield the exporter's name and the path of each export of `source`."""
    with Image.open(source) as image:
        full_side = max(image.size)
    reduced_side = min(MAX_EXPORT_SIDE, full_side * 3 // 4)
    variants = [("jpg", full_side), *((suffix, reduced_side) for suffix in SUFFIXES)]
    for name, export in EXPORTERS.items():
        for suffix, side in variants:
            # ffmpeg copies no EXIF or XMP in either case.
            for preserves_metadata in (True,) if name == "ffmpeg" else (True, False):
                target = output_directory / f"{name}-{side}-{'metadata' if preserves_metadata else 'stripped'}.{suffix}"
                export(source, target, side, preserves_metadata)
                yield name, target


def find_extra_labels(export, source):
    """Return the labels of the items in the file `export` that the file `source` lacks."""
    copy, original = (load_high_res(path.read_bytes(), 64) for path in (export, source))
    items = copy.inventory.find_missing_items(original.inventory, original.encoding.metadata.captured_at)
    return [item.label for item in items]


def classify_exports(source, directory):
    """Yield the exporter's name and "spare", "inventory" or "pixels" for each export of `source`."""
    shutil.copyfile(source, directory / f"original{source.suffix}")
    exports = list(write_exports(source, directory))
    with closing(apsw.Connection(str(directory / "library.db"))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(directory, workers=1)
        members = {member.path: member for group in collection.duplicates() for member in group}
        stored_paths = {path for (path,) in connection.execute("SELECT path FROM cbir_images")}
    if (original := members.get(f"original{source.suffix}")) and original.spare:
        print(source.name, "is wrongly spare.", original.reason, file=sys.stderr)
    for name, path in exports:
        member = members.get(path.name)
        if member and member.spare:
            yield name, "spare"
            continue
        if path.name not in stored_paths:  # Pillow writes a corrupt TIFF if the EXIF has strip offsets.
            print(source.name, path.name, "cannot be decoded, and is not counted.", file=sys.stderr)
            continue
        labels = find_extra_labels(path, source)
        print(source.name, path.name, labels or (member.reason if member else "Not grouped."), file=sys.stderr)
        yield name, "inventory" if labels else "pixels"


def list_sources(data_directory):
    paths = [*sorted(data_directory.glob("camera/*.jp*g")), *sorted(data_directory.glob("metadata/*.jp*g"))]
    return [path for path in paths if ImageStat.Stat(Image.open(path).convert("L")).stddev[0] >= MIN_LUMA_DEVIATION]


if __name__ == "__main__":
    counts = defaultdict(Counter)
    for source in list_sources(Path(sys.argv[1])):
        with tempfile.TemporaryDirectory() as directory:
            for name, outcome in classify_exports(source, Path(directory)):
                counts[name][outcome] += 1
    counts["all"] = sum(counts.values(), Counter())
    rows = [
        (
            name,
            outcome_counts.total(),
            outcome_counts["spare"] / outcome_counts.total(),
            outcome_counts["inventory"],
            outcome_counts["pixels"],
        )
        for name, outcome_counts in counts.items()
    ]
    print_table("Exports", ("exporter", "files", "spare", "missed by the inventory", "missed by the pixels"), rows)
