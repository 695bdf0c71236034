"""Keypoint extraction: preprocessing, detection, selection, description and hashing to a 76-bit binary code.

Each bit of the code is the sign of a linear projection of the patch descriptor. The projections were trained to make
the bits robust to edits (`benchmarks/keypoint_code.py`). Mirroring an image preserves the even bits and inverts the odd
bits, so a mirrored copy needs no separate keypoints.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import float32
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.arrays import Float32Array, IndexArray, UInt8Array
from sqlcbir.descriptors.keypoints import patch_descriptor, scale_space
from sqlcbir.descriptors.keypoints.serialization import CODE_BITS, MAX_STORED_KEYPOINTS, pack_keypoints
from sqlcbir.descriptors.ops.argsort import stable_argsort
from sqlcbir.jit import kernel

WEIGHTS_FILE = Path(__file__).with_name("keypoint_code.json")
# About 270 × 200. Every image is resized to this area, so that keypoint sizes are comparable between images.
DETECTOR_PIXEL_COUNT = 55_000
# Upscaling reveals finer keypoints, but beyond this factor they are interpolation artifacts.
_MAX_UPSCALE_FACTOR = 2
_MAX_SIDE = 4096
_KEYPOINTS_PER_CELL = 5
# A peak's response is divided by its rank within its grid cell, raised to this power. Otherwise text and foliage would
# get all keypoints, and a crop of a low-contrast region would have none.
_RANK_EXPONENT = 2.5


class Keypoints(NamedTuple):
    """The keypoints of an image, highest priority first."""

    geometry: Float32Array  # (n, 4): x and y in pixels from the top left corner, log2 of the scale, angle in radians
    descriptors: Float32Array  # (n, 128), unit L2 norm


def prepare_detector_input(image: Image.Image, pixel_count: int = DETECTOR_PIXEL_COUNT) -> UInt8Array:
    """Return the luma of `image` as uint8 (height, width), resized to about `pixel_count` pixels."""
    scale = min((pixel_count / (image.width * image.height)) ** 0.5, _MAX_UPSCALE_FACTOR, _MAX_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return np.array(
        image.convert("L").resize(size, Image.Resampling.BICUBIC if scale > 1 else Image.Resampling.HAMMING)
    )


def extract_keypoints(gray: UInt8Array) -> bytes:
    """Return the keypoints blob of the preprocessed grayscale image `gray` (rows, columns)."""
    geometry, descriptors = find_keypoints(gray, MAX_STORED_KEYPOINTS)
    return pack_keypoints(gray.shape[1], gray.shape[0], geometry, project_descriptors(descriptors) > 0)


def find_keypoints(gray: UInt8Array, max_peak_count: int, secondary_peak_ratio: float = 1.0) -> Keypoints:
    """Detect and describe keypoints at up to `max_peak_count` scale-space peaks of `gray` (rows, columns).

    If `secondary_peak_ratio` is below 1, a peak may yield two keypoints with different angles.
    """
    octaves = list(scale_space.build_octaves(gray.astype(float32)))
    if not octaves:
        return Keypoints(np.empty((0, 4), float32), np.empty((0, patch_descriptor.DESCRIPTOR_SIZE), float32))
    octave_peaks = [scale_space.find_peaks(levels) for levels in octaves]
    peak_octaves = np.repeat(np.arange(len(octave_peaks)), [len(peaks) for peaks in octave_peaks])
    peaks = np.concatenate(octave_peaks)
    centers = peaks[:, :2] * (1 << peak_octaves)[:, None] + 0.5
    log_scales = np.log2(scale_space.BASE_SIGMA) + peak_octaves + peaks[:, 2] / scale_space.LEVELS_PER_OCTAVE
    cell_side = (gray.size * _KEYPOINTS_PER_CELL / max_peak_count) ** 0.5
    selected = _rank_peaks(centers, peaks[:, 3], cell_side)[:max_peak_count]

    ranks, angles, descriptors = [], [], []
    for octave, levels in enumerate(octaves):
        octave_ranks = np.flatnonzero(peak_octaves[selected] == octave)
        peak_indexes, octave_angles = patch_descriptor.assign_angles(
            levels, peaks[selected[octave_ranks]], secondary_peak_ratio
        )
        ranks.append(octave_ranks[peak_indexes])
        angles.append(octave_angles)
        descriptors.append(
            patch_descriptor.compute_descriptors(levels, peaks[selected[octave_ranks[peak_indexes]]], octave_angles)
        )
    order = np.concatenate(ranks).argsort(kind="stable")
    keypoint_peaks = selected[np.concatenate(ranks)[order]]
    geometry = np.column_stack([centers[keypoint_peaks], log_scales[keypoint_peaks], np.concatenate(angles)[order]])
    return Keypoints(geometry.astype(float32), np.concatenate(descriptors)[order])


def project_descriptors(descriptors: Float32Array) -> Float32Array:
    """Project `descriptors` (n, 128) to (n, 76). A value's sign is a code bit, and its magnitude the confidence."""
    projections = np.empty((len(descriptors), CODE_BITS), float32)
    _apply_weights(descriptors, _load_weights(), projections)
    return projections


def _rank_peaks(centers: NDArray[np.floating], responses: Float32Array, cell_side: float) -> IndexArray:
    """Return peak indexes by descending priority: `responses` penalized by rank within grid cells of `cell_side`."""
    column, row = (centers / cell_side).astype(np.int32).T
    cells = (row * (column.max(initial=0) + 1) + column).astype(np.uint16)
    response_order = stable_argsort(-responses)
    order = response_order[cells[response_order].argsort(kind="stable")]
    ranks = np.arange(1, len(order) + 1) - cells[order].searchsorted(cells[order])
    return np.asarray(order[stable_argsort(-responses[order] / ranks.astype(float32) ** float32(_RANK_EXPONENT))])


@cache
def _load_weights() -> Float32Array:
    """Return the (76, 129) projection matrix. Each row holds the 128 weights of a bit, then its bias."""
    return np.array(json.loads(WEIGHTS_FILE.read_bytes()), float32)


@kernel(fastmath=True)
def _apply_weights(descriptors: Float32Array, weights: Float32Array, projections: Float32Array) -> None:
    """Fill `projections` with the affine map `weights` of `descriptors`, without the threads that BLAS would start."""
    for keypoint in range(len(descriptors)):
        for bit in range(CODE_BITS):
            total = weights[bit, patch_descriptor.DESCRIPTOR_SIZE]
            for i in range(patch_descriptor.DESCRIPTOR_SIZE):
                total += weights[bit, i] * descriptors[keypoint, i]
            projections[keypoint, bit] = total
