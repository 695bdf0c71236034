"""Measures the ranking quality of the `related` method and of sketches: python -m benchmarks.related DATA"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.labelled_dataset import LabelledDataset, print_table

# The palette of the search page's sketch tool.
_PALETTE_HEX = "c62828ef7d1af2cf2b8db84a35702f2aa7a87db4e62455b07a45a8ea7fb0d9bc8c7a5232f7f7f5b5b8ba55585c101010"
PALETTE = np.frombuffer(bytes.fromhex(_PALETTE_HEX), np.uint8).reshape(-1, 3)
# Each value is ((columns, rows) of patches, maximum colour count, fraction of patches that are painted).
SKETCHES = {
    "3 × 3 patches": ((3, 3), 16, 1),
    "4 × 3 patches": ((4, 3), 16, 1),
    "shapes in four paints": ((12, 8), 4, 1),
    "6 × 4 patches, 40% of them unpainted": ((6, 4), 16, 0.6),
}


def make_sketch(path, size, max_color_count, painted_fraction, random):
    """Return an RGBA sketch of the image at `path`: `size` patches in at most `max_color_count` palette colours."""
    patches = np.asarray(Image.open(path).convert("RGB").resize(size, Image.Resampling.BOX), int)
    errors = np.square(patches[:, :, None] - PALETTE).sum(axis=3)
    palette_indices = np.argsort(-np.bincount(errors.argmin(axis=2).ravel(), minlength=len(PALETTE)))[:max_color_count]
    opacity = 255 * (random.random(size[::-1]) < painted_fraction)
    return Image.fromarray(
        np.dstack([PALETTE[palette_indices[errors[..., palette_indices].argmin(axis=2)]], opacity]).astype(np.uint8)
    )


def evaluate_sketches(wang: LabelledDataset):
    random = np.random.default_rng(0)
    for name, parameters in SKETCHES.items():
        results = (wang.collection.search(sketch=make_sketch(path, *parameters, random)) for path in wang.paths)
        yield (
            name,
            np.mean(
                [
                    image_id in [match.id for match in matches]
                    for image_id, matches in zip(wang.ids, results, strict=True)
                ]
            ),
        )


def main(data_directory):
    datasets = {name: LabelledDataset(data_directory / name.lower()) for name in ("Wang", "Caltech", "objects", "cars")}
    print_table(
        "Related",
        ["set", "`blend` mAP", "P@14", "`related` mAP", "P@14"],
        (
            (name, *dataset.evaluate_ranking()[:2], *dataset.evaluate_ranking(method="related")[:2])
            for name, dataset in datasets.items()
        ),
    )
    print_table("Sketches", ["sketch", "its photo is in the first 14"], evaluate_sketches(datasets["Wang"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
