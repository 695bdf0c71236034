"""Measures the ranking quality of `blend` through the public API: python -m benchmarks.quality DATA

DATA contains wang/, caltech/, cars/ and camera/. It prints the tables of docs/quality.md.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import sqlcbir
from benchmarks.support.augmentations import (
    AUGMENTATIONS,
    COLOR_AUGMENTATIONS,
    ORIENTATION_AUGMENTATIONS,
    recompress_image,
    scale_image,
)
from benchmarks.support.labelled_dataset import LabelledDataset, print_table

WEIGHTS = (None, 0, 0.25, 0.5, 0.75, 1, "color", "structure", "texture", "layout")
PAGE_SIZE = 20
PERCENTILES = (1, 10, 50, 90, 99)


def compare_weights(datasets: Iterable[LabelledDataset]):
    for weights in WEIGHTS:
        metrics = [metric for dataset in datasets for metric in dataset.evaluate_ranking(weights=weights)[:2]]
        yield "default" if weights is None else str(weights), *metrics


def evaluate_feedback(dataset: LabelledDataset):
    """Return the precision of the second page after the first is marked by class: no, positive, and all feedback."""
    class_by_id = dict(zip(dataset.ids, dataset.classes, strict=True))

    def measure_precisions(query):
        first_page_ids = [match.id for match in dataset.collection.search(id=query, k=PAGE_SIZE + 1)]
        positive_ids = [image_id for image_id in first_page_ids if class_by_id[image_id] == class_by_id[query]]
        negative_ids = [image_id for image_id in first_page_ids if image_id not in positive_ids]
        for examples in ({"id": query}, {"id": positive_ids}, {"id": positive_ids, "unlike_id": negative_ids}):
            matches = dataset.collection.search(k=PAGE_SIZE + len(first_page_ids), **examples)
            second_page_ids = [match.id for match in matches if match.id not in first_page_ids][:PAGE_SIZE]
            yield np.mean([class_by_id[image_id] == class_by_id[query] for image_id in second_page_ids])

    return np.mean([list(measure_precisions(query)) for query in dataset.ids], axis=0)


def evaluate_augmentations(wang: LabelledDataset):
    for name, augmentation in AUGMENTATIONS.items():
        options = (
            {"any_orientation": True}
            if name in ORIENTATION_AUGMENTATIONS
            else {"weights": 0}
            if name in COLOR_AUGMENTATIONS
            else {}
        )
        copies = wang.extract_augmented_features(augmentation)
        pairs = zip(copies, wang.ids, strict=True)
        scores = [
            wang.collection.search(copy, where=f"id = {image_id}", **options)[0].score for copy, image_id in pairs
        ]
        setting = ", ".join(f"{option}={value}" for option, value in options.items())
        yield name, setting, wang.measure_top1_accuracy(copies, **options), np.median(scores)


def score_camera_files(wang: LabelledDataset, directory):
    """Yield the minimum and median score of the JPEG files in `directory` against downscaled copies of themselves."""
    paths = sorted(directory.glob("*.jpg"))
    originals = [sqlcbir.features(path) for path in paths]
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    downscaled = [scale_image(image, 1024 / max(image.size)) for image in images]
    for side, format in ((1024, "WEBP"), (320, "WEBP"), (256, "PNG"), (128, "PNG"), (64, "PNG"), (32, "PNG")):
        copies = [sqlcbir.features(recompress_image(scale_image(image, side / 1024), format)) for image in downscaled]
        scores = wang.score_pairs(originals, copies)
        yield f"{side}-pixel {format}", scores.min(), np.median(scores)


def make_window_crop(left):
    """Return an augmentation that crops a 70% window at the normalized offset `left`, to simulate another viewpoint."""
    box = np.array([left, left / 2, left + 0.7, left / 2 + 0.7])
    return lambda image: image.crop(tuple(box * (*image.size, *image.size)))


def compute_score_percentiles(wang: LabelledDataset):
    """Return the percentiles of `cbir_sim` for each type of pair."""
    features = wang.features
    first, second = np.random.default_rng(0).integers(len(features), size=(2, 100_000))
    scores = wang.score_pairs([features[index] for index in first], [features[index] for index in second])
    same_class = wang.classes[first] == wang.classes[second]
    copy = wang.extract_augmented_features(lambda image: recompress_image(scale_image(image, 0.75), "JPEG", quality=70))
    scores_by_pair_type = {
        "a copy (75% size, JPEG quality 70)": wang.score_pairs(features, copy),
        "the same scene (two overlapping views)": wang.score_pairs(
            wang.extract_augmented_features(make_window_crop(0)), wang.extract_augmented_features(make_window_crop(0.2))
        ),
        "a photo's best match": [wang.collection.search(id=image_id, k=2)[1].score for image_id in wang.ids],
        "related (the same class)": scores[same_class & (first != second)],
        "unrelated (different classes)": scores[~same_class],
    }
    return [(pair_type, *np.percentile(values, PERCENTILES)) for pair_type, values in scores_by_pair_type.items()]


def main(data_directory):
    datasets = {name: LabelledDataset(data_directory / name.lower()) for name in ("Wang", "Caltech", "cars")}
    wang = datasets["Wang"]
    columns = [f"{name} {metric}" for name in datasets for metric in ("mAP", "P@14")]
    print_table("Ranking", ["weights", *columns], compare_weights(datasets.values()))
    print_table(
        "Feedback",
        ["set", "no feedback", "likes", "likes and dislikes"],
        ((name, *evaluate_feedback(datasets[name])) for name in ("Wang", "Caltech")),
    )
    print_table("Edited copies", ["edit", "setting", "original first", "median score"], evaluate_augmentations(wang))
    print_table(
        "Camera files", ["copy", "lowest score", "median score"], score_camera_files(wang, data_directory / "camera")
    )
    print_table("Scores", ["pair", *(f"{percent}%" for percent in PERCENTILES)], compute_score_percentiles(wang))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
