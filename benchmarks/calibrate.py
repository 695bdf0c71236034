"""Writes sqlcbir/descriptors/channels/calibration.json: python -m benchmarks.calibrate DATA/wang DATA/caltech DATA/cars

The file holds the means and whitening matrices for channel standardization, fitted without labels. Run this after
changing what a block measures. New constants change every image's bytes, so they need a new features blob version.
"""

import argparse
import json
import math
from importlib import resources
from pathlib import Path

import numpy as np

from sqlcbir.descriptors.centroids import compute_centroid_distances
from sqlcbir.descriptors.channels.extract import BLOCKS, get_channel_permutations, measure_channels
from sqlcbir.descriptors.channels.standardize import NORM_OFFSET
from sqlcbir.descriptors.segmentation import find_regions
from sqlcbir.imaging.decode import decode_image

# Full whitening (a power of 0.5 and no ridge) would amplify the weakest components, which are mostly noise.
WHITENING_POWER = 0.4
RIDGE = 0.3


def measure_image(path):
    """Return the 384 unstandardized channel values of the image at `path`."""
    pixels = decode_image(path).pixels
    return measure_channels(pixels, find_regions(pixels), compute_centroid_distances(pixels))


def fit_calibration(measurements):
    """Return the constants of each block by name, from `measurements` of shape (photos, 384)."""
    oriented_values = measurements[:, get_channel_permutations()].astype(float)
    calibration, start = {}, 0
    for block in (block for blocks in BLOCKS.values() for block in blocks):
        stop = start + math.prod(block.shape)
        calibration[block.name] = calibrate_block(block, oriented_values[..., start:stop])
        start = stop
    return calibration


def calibrate_block(block, oriented_values):
    """Return the constants of `block` from `oriented_values`, of shape (photos, 8 orientations, block size).

    Pooling all eight orientations makes standardization commute with rotations and reflections.
    """
    mean = oriented_values.mean(axis=(0, 1))
    deviations = (oriented_values - mean).reshape(-1, len(mean))
    matrix = np.float64(1)
    if block.decorrelated:
        variances, eigenvectors = np.linalg.eigh(np.cov(deviations.T))
        matrix = eigenvectors * (variances + RIDGE * variances.mean()) ** -WHITENING_POWER @ eigenvectors.T
    matrix = matrix / np.abs(deviations.dot(matrix)).sum(axis=1).mean()
    upright = (oriented_values[:, 0] - mean).dot(matrix)
    normalized = upright / (np.abs(upright).sum(axis=1, keepdims=True) + NORM_OFFSET) ** block.norm_exponent
    spread = np.abs(normalized - np.random.default_rng(0).permutation(normalized)).sum(axis=1).mean()
    return {"spread": round(spread, 3), "mean": mean.round(4).tolist(), "matrix": matrix.round(4).tolist()}


def format_calibration(calibration):
    """Serialize `calibration` with one line per matrix row, so that the file is readable and diffs well."""
    return json.dumps(calibration).replace("], ", "],\n  ").replace("}, ", "},\n") + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="directories of varied JPEG photos")
    paths = [path for directory in parser.parse_args().directories for path in sorted(directory.rglob("*.jpg"))]
    output_path = resources.files("sqlcbir.descriptors.channels") / "calibration.json"
    output_path.write_text(format_calibration(fit_calibration(np.array([measure_image(path) for path in paths]))))
    print(f"Wrote {output_path} from {len(paths)} photos.")


if __name__ == "__main__":
    main()
