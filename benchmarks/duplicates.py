"""Measures how often `duplicates` groups a copy or an edit with its original, against `imagehash.phash`.

    python -m benchmarks.duplicates DATA

Every fifth photo of a data set gets one augmentation at a time and is saved as a JPEG of quality 90, so each match is
direct and not transitive.
"""

import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support.augmentations import AUGMENTATIONS, COMMON_EDITS, scale_image
from benchmarks.support.labelled_dataset import print_table

COPY_AUGMENTATIONS = {
    **{name: AUGMENTATIONS[name] for name in ("half size", "JPEG quality 25", "WebP", "mirrored", "turned 90")},
    "quarter size": lambda image: scale_image(image, 0.25),
    "enlarged by half": lambda image: scale_image(image, 1.5),
}
_MAX_PHASH_DISTANCE = 10  # Hamming distance, of 64 bits.


def measure_grouping_recall(paths, augmentations, kind, include_phash=False):
    """Map each name in `augmentations` to the fractions of copies that are grouped, spare, and chosen as keeper."""
    sample_indexes, rows = range(0, len(paths), 5), {}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(apsw.Connection(os.path.join(temporary_directory, "p.db"))) as connection,
    ):
        original_directory, augmented_directory = Path(temporary_directory, "a"), Path(temporary_directory, "b")
        original_directory.mkdir()
        augmented_directory.mkdir()
        for index, path in enumerate(paths):
            shutil.copy(path, original_directory / f"{index}.jpg")
        collection = sqlcbir.Collection(connection)
        for name, augment in augmentations.items():
            for index in sample_indexes:
                augment(Image.open(paths[index]).convert("RGB")).save(augmented_directory / f"{index}.jpg", quality=90)
            collection.ingest(original_directory, augmented_directory)
            groups = collection.duplicates(kind=kind, where="path GLOB 'b/*'")
            members = {member.path: (index, member) for index, group in enumerate(groups) for member in group}
            pairs = [(members.get(f"a/{index}.jpg"), members.get(f"b/{index}.jpg")) for index in sample_indexes]
            grouped = [
                (original[1], augmented[1])
                for original, augmented in pairs
                if original and augmented and original[0] == augmented[0]
            ]
            counts = (
                len(grouped),
                sum(copy.spare for _, copy in grouped),
                sum(copy.compared_with == copy.id for _, copy in grouped),
            )
            rows[name] = [count / len(sample_indexes) for count in counts]
            if include_phash:
                rows[name].append(
                    _measure_phash_recall(
                        [(paths[index], augmented_directory / f"{index}.jpg") for index in sample_indexes]
                    )
                )
    return rows


def _measure_phash_recall(pairs):
    import imagehash

    return np.mean(
        [
            imagehash.phash(Image.open(first)) - imagehash.phash(Image.open(second)) <= _MAX_PHASH_DISTANCE
            for first, second in pairs
        ]
    )


if __name__ == "__main__":
    for name in "wang", "caltech":
        photos = sorted(Path(sys.argv[1], name).glob("*/*.jpg"))
        for augmentations, kind in (COPY_AUGMENTATIONS, "copy"), (COMMON_EDITS, "edit"):
            rows = [
                (label, *fractions)
                for label, fractions in measure_grouping_recall(photos, augmentations, kind, include_phash=True).items()
            ]
            print_table(f"{name}, --kind {kind}", ("change", "grouped", "spare", "comes first", "phash"), rows)
