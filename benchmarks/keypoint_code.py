"""Fits the projection from a patch descriptor to a keypoint's binary code, and writes it into the package.

    python -m benchmarks.keypoint_code DATA

Codes are comparable only if they come from the same weights, so new weights require a new file format.

Each photo is warped, gamma-adjusted and compressed, which gives pairs of descriptors of the same keypoint. Linear
discriminant analysis finds the directions that maximize the variance between keypoints relative to that within pairs.
It runs once in the subspace that mirroring preserves and once in the one that it negates, for the even and odd bits.
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import linalg

from benchmarks.support.hard_augmentations import encode_as_jpeg
from benchmarks.support.synthetic_corpus import list_real_photos
from sqlcbir.descriptors.keypoints import patch_descriptor
from sqlcbir.descriptors.keypoints.extract import WEIGHTS_FILE, find_keypoints, prepare_detector_input
from sqlcbir.descriptors.keypoints.serialization import CODE_BITS, MAX_STORED_KEYPOINTS
from sqlcbir.imaging.decode import decode_image
from sqlcbir.matching.keypoints.inverted_index import CELL_BITS

DIRECTION_COUNT = 24  # For each parity: the even bits and the odd bits.


def extract_descriptor_pairs(path, random):
    """Return descriptors of the keypoints in both the thumbnail of `path` and an augmented copy: (pairs, 2, size)."""
    photo, grey = Image.open(path).convert("L"), prepare_detector_input(decode_image(path).preview)
    zoom, angle = random.uniform(0.6, 1.6), random.uniform(-0.5, 0.5)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    warp = zoom * rotation @ (np.eye(2) + random.normal(0, 0.06, (2, 2)))
    size = np.array(grey.shape[::-1]) * zoom * 1.1
    shift = size / 2 - warp @ grey.shape[::-1] / 2
    inverse_warp = np.linalg.inv(warp) * photo.width / grey.shape[1]
    coefficients = np.column_stack([inverse_warp / 2, -inverse_warp @ shift]).ravel().tolist()
    copy = photo.transform(
        (2 * size).astype(int).tolist(), Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC
    )
    gamma = random.uniform(0.7, 1.4)
    encoded = encode_as_jpeg(
        copy.reduce(2).point(lambda level: 255 * (level / 255) ** gamma), int(random.integers(40, 90))
    )

    original_keypoints, copy_keypoints = (
        find_keypoints(grey, MAX_STORED_KEYPOINTS),
        find_keypoints(np.array(Image.open(io.BytesIO(encoded))), 800, 0.7),
    )
    sizes = 2 ** original_keypoints.geometry[:, 2:3] * zoom
    same_position = (
        np.linalg.norm(
            (original_keypoints.geometry[:, :2] @ warp.T + shift)[:, None] - copy_keypoints.geometry[:, :2], axis=2
        )
        < 0.8 * sizes
    )
    same_size = np.abs(np.log2(sizes) - copy_keypoints.geometry[:, 2]) < 0.43
    same_angle = np.cos(copy_keypoints.geometry[:, 3] - original_keypoints.geometry[:, 3:] - angle) > 0.92
    first, second = np.nonzero(same_position & same_size & same_angle)
    return np.stack([original_keypoints.descriptors[first], copy_keypoints.descriptors[second]], axis=1)


def fit_code_weights(pairs, random):
    """Return the integer weights of each code bit, with its bias in the last column, fitted to descriptor `pairs`."""
    mirror, identity = patch_descriptor.get_mirror_permutation(), np.eye(patch_descriptor.DESCRIPTOR_SIZE)
    pairs = np.concatenate([pairs, pairs[..., mirror]]).astype(np.float64)
    total_covariance, pair_covariance = np.cov(pairs[:, 0].T), np.cov((pairs[:, 0] - pairs[:, 1]).T) / 2
    pair_covariance += 0.1 * pair_covariance.diagonal().mean() * identity
    weights, cell_bit_count, signature_bit_count = (
        np.empty((CODE_BITS, patch_descriptor.DESCRIPTOR_SIZE)),
        CELL_BITS // 2,
        (CODE_BITS - CELL_BITS) // 2,
    )
    for parity, sign in enumerate((1, -1)):
        basis = linalg.orth(identity + sign * identity[mirror])
        eigenvalues, directions = linalg.eigh(basis.T @ total_covariance @ basis, basis.T @ pair_covariance @ basis)
        eigenvalues, directions = (
            eigenvalues[::-1][:DIRECTION_COUNT],
            (basis @ directions[:, ::-1])[:, :DIRECTION_COUNT],
        )
        # The most discriminative directions select the inverted index's cell. They carry less information within a
        # cell, so the other bits give them less weight.
        cell_weights = (
            directions[:, :cell_bit_count]
            / eigenvalues[:cell_bit_count] ** 0.5
            @ _make_random_rotation(cell_bit_count, random)
        )
        discount = np.where(np.arange(DIRECTION_COUNT) < cell_bit_count, 0.7, 1)
        signature_weights = (
            directions
            * discount
            / eigenvalues**0.25
            @ _make_random_rotation(signature_bit_count, random)[:DIRECTION_COUNT]
        )
        weights[parity::2] = np.hstack([cell_weights, signature_weights]).T
    weights = np.rint(100 * weights / np.sqrt(np.diag(weights @ total_covariance @ weights.T))[:, None])
    return np.column_stack([weights, np.rint(-weights @ pairs[:, 0].mean(axis=0))]).astype(int)


def _make_random_rotation(size, random):
    return np.linalg.qr(random.normal(size=(size, size)))[0]


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    # The benchmarks take their queries from the photos at even indices.
    photos = list_real_photos(Path(sys.argv[1]))
    rows = fit_code_weights(
        np.concatenate([extract_descriptor_pairs(path, generator) for path in photos[1::2]]), generator
    ).tolist()
    WEIGHTS_FILE.write_text("[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]\n")
