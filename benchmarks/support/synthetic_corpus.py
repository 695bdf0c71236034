"""Generates and caches large collections of distinct random crops and augmentations of real photos.

Every 20th photo is held out, to serve as a query that has no copy in the collection.
"""

import hashlib
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support.timing import SQLCBIR_COMMAND, remove_file, run_command
from sqlcbir.descriptors.keypoints.extract import WEIGHTS_FILE

IMAGES_PER_DIRECTORY = 1000
IMAGE_SIDE = 192  # Pixels. Features are computed at this size.
_LUMA = np.array([0.299, 0.587, 0.114])


class SyntheticCorpus:
    """A synthetic corpus derived from the photos in `data_directory`, and cached in `cache_directory`."""

    def __init__(self, data_directory, cache_directory):
        self.data_directory, self.cache_directory = Path(data_directory), Path(cache_directory)
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        self.query_files = list_real_photos(self.data_directory)[::20]
        self.queries = [sqlcbir.features(path) for path in self.query_files]
        # The hash invalidates cached databases when the feature extraction changes.
        self._version = hashlib.sha256(b"".join(self.queries) + WEIGHTS_FILE.read_bytes()).hexdigest()[:8]

    def ensure_directories(self, image_count):
        """Return directories that contain `image_count` JPEG files in total, generating any that are missing."""
        directories = [
            self.cache_directory / "files" / f"{index:04}" for index in range(image_count // IMAGES_PER_DIRECTORY)
        ]
        if missing := [directory for directory in directories if not directory.exists()]:
            print(f"Making {len(missing) * IMAGES_PER_DIRECTORY:,} files…", file=sys.stderr)
            with ProcessPoolExecutor() as executor:
                list(executor.map(partial(_write_directory, self.data_directory), missing))
        return directories

    def ensure_database(self, image_count):
        """Return the path of a database of `image_count` images, generating it if it is missing.

        Up to 100,000 images are ingested from files. Larger counts are added as features, without thumbnails.
        """
        path = self.cache_directory / f"{image_count}-{self._version}.db"
        if not path.exists():
            print(f"Making a database of {image_count:,} images…", file=sys.stderr)
            partial_path = remove_file(path.with_suffix(".part"))
            if image_count <= 100 * IMAGES_PER_DIRECTORY:
                run_command(*SQLCBIR_COMMAND, "ingest", partial_path, *self.ensure_directories(image_count))
            else:
                with ProcessPoolExecutor() as executor, closing(apsw.Connection(str(partial_path))) as connection:
                    batches = executor.map(
                        partial(_extract_directory_features, self.data_directory),
                        range(image_count // IMAGES_PER_DIRECTORY),
                    )
                    sqlcbir.Collection(connection).add(item for batch in batches for item in batch)
            partial_path.rename(path)
        return path


def list_real_photos(data_directory):
    """Return the paths of the Wang, Caltech and cars photos in `data_directory`."""
    return [path for name in ("wang", "caltech", "cars") for path in sorted((data_directory / name).glob("*/*.jpg"))]


@cache
def _load_source_photos(data_directory):
    return [
        Image.open(path).convert("RGB") for index, path in enumerate(list_real_photos(data_directory)) if index % 20
    ]


def _generate_variants(data_directory, directory_index):
    """Yield one directory's (name, image) pairs: crops of 25 to 100% of a photo, randomly mirrored and recoloured."""
    random, sources = np.random.default_rng(directory_index), _load_source_photos(data_directory)
    for index in range(IMAGES_PER_DIRECTORY):
        source = sources[random.integers(len(sources))]
        width, height = source.size * random.uniform(0.5, 1, 2)
        x, y = random.random(2) * (source.width - width, source.height - height)
        size = [max(1, round(length * IMAGE_SIDE / max(width, height))) for length in (width, height)]
        image = source.resize(size, Image.Resampling.BILINEAR, (x, y, x + width, y + height))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        saturation, gains = random.uniform(0.6, 1.4), random.uniform(0.75, 1.25) * random.uniform(0.9, 1.1, (3, 1))
        color_matrix = gains * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        matrix = np.hstack([color_matrix, np.full((3, 1), random.uniform(-20, 20))])
        yield f"{index:03}.jpg", image.convert("RGB", tuple(matrix.ravel()))


def _write_directory(data_directory, directory):
    partial_path = directory.with_suffix(".part")
    partial_path.mkdir(parents=True, exist_ok=True)
    for name, image in _generate_variants(data_directory, int(directory.name)):
        image.save(partial_path / name, quality=85)
    os.rename(partial_path, directory)


def _extract_directory_features(data_directory, index):
    return [
        (f"files/{index:04}/{name}", sqlcbir.features(image))
        for name, image in _generate_variants(data_directory, index)
    ]
