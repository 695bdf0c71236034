"""Measures whether `duplicates --spares` ever lists a unique image, or the best file of an image.

    python -m benchmarks.retention DATA

It builds a library in which each file name starts with the id of its source image, and only files named "original" have
full quality. A spare is wrong if it is an original without an identical file, if its keeper has another source image,
or if either is rotated or mirrored. The baseline groups by equal `imagehash.phash` and keeps the largest file.
"""

import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
from PIL import Image, ImageChops, ImageOps

import sqlcbir
from benchmarks.support import hard_negatives
from benchmarks.support.augmentations import scale_image
from benchmarks.support.labelled_dataset import print_table

# Each saves a copy of `image` with the path prefix `name`. Mirrored and rotated copies must not be spare.
EXPORTS = [
    lambda image, name: scale_image(image, 0.5).save(f"{name}-half.jpg", quality=85),
    lambda image, name: scale_image(image, 1.5).save(f"{name}-enlarged.jpg", quality=90),
    lambda image, name: ImageOps.mirror(image).save(f"{name}-mirrored.jpg", quality=80),
    lambda image, name: image.rotate(90, expand=True).save(f"{name}-rotated.jpg", quality=92),
    lambda image, name: image.save(f"{name}-web.webp", quality=75),
    lambda image, name: image.save(f"{name}-rough.jpg", quality=40),
]


def generate_burst(photo, random):
    """Yield three noisy exposures of `photo`: unchanged, with a small patch moved, and shifted by one pixel."""
    moved, side_length = photo.copy(), photo.width // 30
    x, y = photo.width // 2, photo.height // 2
    moved.paste(photo.crop((x + side_length, y + side_length, x + 2 * side_length, y + 2 * side_length)), (x, y))
    for frame in photo, moved, ImageChops.offset(photo, 1, 0):
        noisy = np.asarray(frame) + random.normal(0, 2.5, (photo.height, photo.width, 1))
        yield Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def build_library(data, directory, stride=1):
    """Build the test library in `directory` from every `stride`-th photo in `data`, plus synthetic images."""
    random, count = np.random.default_rng(0), 0

    def add_image(category, source, suffix=".jpg", add_copies=True):
        nonlocal count
        count += 1
        name = directory / category / f"{count:04}"
        name.parent.mkdir(exist_ok=True)
        original = f"{name}-original{suffix}"
        shutil.copyfile(source, original) if isinstance(source, Path) else source.save(original, quality=92)
        if add_copies and count % 3 == 0:
            shutil.copyfile(original, f"{name}-original (1){suffix}")
            with Image.open(original) as image:
                if not image.has_transparency_data:
                    EXPORTS[count // 3 % len(EXPORTS)](ImageOps.exif_transpose(image).convert("RGB"), name)

    cameras = sorted(data.glob("camera/*.jpg"))[::stride]
    for path in [*sorted(data.glob("wang/*/*.jpg"))[::stride], *cameras]:
        add_image("photos", path)
    for path in sorted(data.glob("objects/*/*.jpg"))[-400 // stride :]:
        add_image("objects", path)
    photos = [ImageOps.contain(Image.open(path).convert("RGB"), (1600, 1600)) for path in cameras]
    for photo in photos:
        # Cropped, so that they are not copies of the camera files.
        for frame in generate_burst(photo.crop((100, 100, photo.width - 50, photo.height - 50)), random):
            add_image("bursts", frame, add_copies=False)
    for seed in range(60 // stride):
        add_image("documents", hard_negatives.draw_invoice(seed), (".png", ".jpg")[seed % 2])
        add_image("documents", hard_negatives.draw_text_page(seed).convert("RGB"), ".png")
        add_image("screenshots", hard_negatives.draw_screenshot(seed, photos[0]), (".png", ".jpg")[seed % 2])
        add_image("icons", hard_negatives.draw_icon(seed), ".png")
        add_image("icons", hard_negatives.draw_logo(seed), ".png")


def get_source_id(path):
    """Return the id of the source image of the file `path`."""
    return Path(path).name[:4]


def is_reoriented(path):
    return Path(path).stem.endswith(("-mirrored", "-rotated"))


def count_spares(pairs, method_name="sqlcbir"):
    """Count the right and wrong (spare, keeper) path `pairs` per category, and print the first wrong ones."""
    counts = defaultdict(Counter)
    for spare, keeper in pairs:
        is_wrong = get_source_id(spare) != get_source_id(keeper) or ("original" in spare and "original" not in keeper)
        is_wrong = is_wrong or is_reoriented(spare) or is_reoriented(keeper)
        counts[Path(spare).parent.name]["wrong" if is_wrong else "right"] += 1
        if is_wrong and counts[Path(spare).parent.name]["wrong"] < 4:
            print(f"{method_name} calls {spare} spare beside {keeper}", file=sys.stderr)
    return counts


def find_spares(directory):
    """Ingest `directory` and return the (spare, keeper) path pairs of `duplicates`."""
    with closing(apsw.Connection(str(directory / "library.db"))) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(directory)
        members = {member.id: member for group in collection.duplicates() for member in group}
    return [(member.path, members[member.compared_with].path) for member in members.values() if member.spare]


def find_phash_spares(directory):
    """Return the (spare, keeper) path pairs of the perceptual-hash baseline."""
    import imagehash

    paths_by_hash = defaultdict(list)
    for path in sorted(directory.glob("*/*"), key=lambda path: -path.stat().st_size):
        paths_by_hash[str(imagehash.phash(Image.open(path)))].append(f"{path.parent.name}/{path.name}")
    return [(spare, paths[0]) for paths in paths_by_hash.values() for spare in paths[1:]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        library = Path(temporary_directory)
        build_library(Path(sys.argv[1]), library)
        sqlcbir_counts, phash_counts = (
            count_spares(find_spares(library)),
            count_spares(find_phash_spares(library), "phash"),
        )
        rows = []
        for category in sorted(path for path in library.iterdir() if path.is_dir()):
            files = list(category.iterdir())
            counts = [
                method[category.name][outcome]
                for method in (sqlcbir_counts, phash_counts)
                for outcome in ("right", "wrong")
            ]
            copy_count = len(files) - len(set(map(get_source_id, files))) - sum(map(is_reoriented, files))
            rows.append((category.name, len(files), copy_count, *counts))
    print_table("Spares", ("pictures", "files", "could go", "right", "wrong", "phash, right", "phash, wrong"), rows)
