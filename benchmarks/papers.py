"""Reproduces the experiments of the two papers on the Wang dataset: python -m benchmarks.papers DATA

It prints the tables of docs/experiments.md.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.augmentations import AUGMENTATIONS, ORIENTATION_AUGMENTATIONS
from benchmarks.support.labelled_dataset import LabelledDataset, print_table
from sqlcbir.descriptors.segmentation import DEFAULT_HS, DEFAULT_SEGMENTATION_SIDE, find_regions
from sqlcbir.imaging.decode import decode_image
from sqlcbir.scoring.clusters import DEFAULT_N
from sqlcbir.search.evaluation import compute_ranking_metrics

K = 14
METRIC_NAMES = ("mAP", f"P@{K}", f"R@{K}")
HISTOGRAM_SHAPES = {"RGB": (8, 8, 8), "HSV": (16, 4, 4)}
# Chen et al. do not say how many colours their dominant-colour histograms keep.
DOMINANT_COLOR_COUNT = 8


def compute_histogram(pixels, color_space):
    """Return the normalized colour histogram of the RGB array `pixels` in `color_space`."""
    shape = HISTOGRAM_SHAPES[color_space]
    levels = np.asarray(Image.fromarray(pixels).convert(color_space)).reshape(-1, 3).astype(int) * shape // 256
    return np.bincount(np.ravel_multi_index(levels.T, shape), minlength=np.prod(shape)) / len(levels)


def evaluate_histograms(histograms, classes):
    """Return the mAP, precision and recall of ranking `histograms` by L1 distance, with `classes` as ground truth."""
    rows = []
    for query_index, query_histogram in enumerate(histograms):
        order = np.abs(histograms - query_histogram).sum(axis=1).argsort(kind="stable")
        precision, recall, average_precision, *_ = compute_ranking_metrics(
            classes[order[order != query_index]] == classes[query_index], K
        )
        rows.append((average_precision, precision, recall))
    return np.mean(rows, axis=0)


def compare_methods(wang: LabelledDataset, thumbnails):
    for color_space in HISTOGRAM_SHAPES:
        full = np.array([compute_histogram(pixels, color_space) for pixels in thumbnails], np.float32)
        dominant = np.where(full >= np.sort(full)[:, [-DOMINANT_COLOR_COUNT]], full, 0)
        yield f"{color_space} histogram, dominant colours", *evaluate_histograms(dominant, wang.classes)
        yield f"{color_space} histogram, full", *evaluate_histograms(full, wang.classes)
    yield "`clusters`, w 0.8", *wang.evaluate_ranking(method="clusters", weights=0.8)
    for method in ("clusters", "centroid", "blend"):
        yield f"`{method}`", *wang.evaluate_ranking(method=method)


def sweep_weight(wang: LabelledDataset):
    for w in (0, 0.2, 0.3, 0.5, 0.8, 1):
        yield str(w), *wang.evaluate_ranking(method="clusters", weights=w), *wang.evaluate_ranking(weights=w)


def compute_cluster_terms(first, second):
    """Return 1 − ADRC and 1 − ADRP of the segmentations `first` and `second`."""
    colors, area_fractions = np.zeros((2, DEFAULT_N, 3)), np.zeros((2, DEFAULT_N, 1))
    for index, regions in enumerate((first, second)):
        count = min(DEFAULT_N, len(regions.area_fractions))
        colors[index, :count], area_fractions[index, :count, 0] = regions.colors[:count], regions.area_fractions[:count]
    return [
        1 - np.linalg.norm(pair[0] - pair[1], axis=1).sum() / np.linalg.norm(pair, axis=2).sum(axis=1).max()
        for pair in (colors, area_fractions)
    ]


def measure_thumbnail_effect(thumbnails):
    """Yield the change in each term when both photos are segmented at a quarter of the size, with a scaled window."""
    pairs = list(zip(thumbnails[::20], thumbnails[1::20], strict=True))
    large, small = (
        np.array(
            [
                compute_cluster_terms(
                    *(find_regions(pixels, DEFAULT_HS * side / DEFAULT_SEGMENTATION_SIDE, side=side) for pixels in pair)
                )
                for pair in pairs
            ]
        )
        for side in (4 * DEFAULT_SEGMENTATION_SIDE, DEFAULT_SEGMENTATION_SIDE)
    )
    for term, changes in zip(("1 − ADRC", "1 − ADRP"), np.abs(large - small).T, strict=True):
        yield term, np.median(changes), changes.max(), np.mean(changes <= 0.024)


def compare_codebooks(wang: LabelledDataset):
    for bins in (256, 512, 1024):  # The default is last, so that later tables use it.
        wang.collection.train(bins=bins, size=256)
        cell_sizes = np.ravel(list(wang.connection.execute("SELECT count(*) FROM cbir_images GROUP BY vq_code")))
        yield bins, *wang.evaluate_ranking(method="centroid"), cell_sizes[cell_sizes < 20].sum() / cell_sizes.sum()


def evaluate_augmentations(wang: LabelledDataset):
    for name in ("half size", "10% shift", "10% shift, black fill", *ORIENTATION_AUGMENTATIONS, "hue turned 120"):
        copies = wang.extract_augmented_features(AUGMENTATIONS[name])
        orientation_options = {"any_orientation": name in ORIENTATION_AUGMENTATIONS}
        weights = {"weights": 0.2} if name.startswith("hue") else {}
        yield (
            name,
            wang.measure_top1_accuracy(copies, method="clusters", **weights),
            wang.measure_top1_accuracy(copies, method="centroid", **orientation_options),
            wang.measure_top1_accuracy(copies, **orientation_options, **weights),
        )


def main(data_directory):
    wang = LabelledDataset(data_directory / "wang")
    thumbnails = [decode_image(path).pixels for path in wang.paths]
    print_table("Methods", ["method", *METRIC_NAMES], compare_methods(wang, thumbnails))
    sweep_columns = [f"`{method}` {name}" for method in ("clusters", "blend") for name in METRIC_NAMES]
    print_table("The weight", ["w", *sweep_columns], sweep_weight(wang))
    print_table(
        "Principal clusters",
        ["N", *METRIC_NAMES],
        ((count, *wang.evaluate_ranking(method="clusters", clusters=count)) for count in (1, 2, 4, 8)),
    )
    print_table(
        "Thumbnailing", ["term", "median change", "largest", "within 0.024"], measure_thumbnail_effect(thumbnails)
    )
    print_table("Codebooks", ["bins", *METRIC_NAMES, "in a cell of under 20"], compare_codebooks(wang))
    print_table(
        "Edits: the original comes first", ["edit", "`clusters`", "`centroid`", "`blend`"], evaluate_augmentations(wang)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
