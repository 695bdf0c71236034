"""Helpers for the quality benchmarks: a labelled dataset as a collection, and Markdown tables."""

from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from sqlcbir.descriptors.channels.registry import DEFAULT_W


class LabelledDataset:
    """The photos in `directory`, whose subdirectories are their classes. Photo i has the id `ids[i]`."""

    def __init__(self, directory):
        self.paths = sorted(Path(directory).glob("*/*.*"))
        if not self.paths:
            raise SystemExit(f"No photos in subdirectories of {directory}.")
        self.classes = np.array([path.parent.name for path in self.paths])
        self.features = [sqlcbir.features(path) for path in self.paths]
        self.connection = apsw.Connection(":memory:")
        self.collection = sqlcbir.Collection(self.connection)
        names = [f"{path.parent.name}/{path.name}" for path in self.paths]
        self.ids = self.collection.add(zip(names, self.features, strict=True), thumbnails=False)

    def evaluate_ranking(self, **options):
        """Return the mAP, precision at 14 and recall at 14 of a search with `options`."""
        quality = self.collection.evaluate(**options)[0]
        return quality.map, quality.precision, quality.recall

    def extract_augmented_features(self, augmentation):
        """Return the features of each photo after applying `augmentation`."""
        return [sqlcbir.features(augmentation(Image.open(path).convert("RGB"))) for path in self.paths]

    def measure_top1_accuracy(self, copies, **options):
        """Return the fraction of `copies`, one features blob per photo, whose search ranks the original first."""
        top_ids = [self.collection.search(copy, k=1, **options)[0].id for copy in copies]
        return np.mean(np.equal(top_ids, self.ids))

    def score_pairs(self, first, second, weights=DEFAULT_W):
        """Return `cbir_sim` of each pair of features blobs from the lists `first` and `second`."""
        rows = ((*pair, weights) for pair in zip(first, second, strict=True))
        return np.ravel(list(self.connection.executemany("SELECT cbir_sim(?, ?, ?)", rows)))


def print_table(title, header, rows):
    """Print `rows` as a Markdown table under the heading `title`, with floats to three decimals."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
