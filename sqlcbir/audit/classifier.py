"""Predicts each image's class from the labels of the others, by leave-one-out kernel ridge regression.

The closed form inverts an n × n matrix. A large set is therefore partitioned into blocks of similar images, in several
ways, and the blocks' predictions are combined.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Float32Array, Float64Array, IndexArray
from sqlcbir.audit.distances import ImageDistances
from sqlcbir.ingest.report import ProgressCallback

_MAX_EXACT_COUNT = 1200
_BLOCK_SIZE, _PARTITION_COUNT = 500, 4
_TOP_CLASS_COUNT = 12
_RIDGE = 0.3
# Two images within this fraction of the median distance are copies. If their labels differ, neither is trusted.
_MAX_COPY_DISTANCE, _UNTRUSTED_RIDGE = 0.15, 1000
# The candidates for the factor that turns the regression's outputs into the logits of a softmax.
_SOFTMAX_SCALES = np.geomspace(2, 32, 13)
_OFFSET_FACTOR, _OFFSET_PRIOR_COUNT = 0.38, 10


class ClassPredictions(NamedTuple):
    """The predictions for n images. A regression output is near 1 for a sure member of a class, and else near 0."""

    own_outputs: Float64Array  # (n,): the output for the image's own class.
    other_outputs: Float64Array  # (n,): the highest output for any other class.
    other_classes: IndexArray  # (n,): that class, or the own class if no other was near.
    own_probabilities: Float64Array  # (scales, n): the softmax of the own class, for each of `_SOFTMAX_SCALES`.


def predict_classes(
    distances: ImageDistances, rows: IndexArray, classes: IndexArray, progress: ProgressCallback
) -> ClassPredictions:
    """Return the predictions for the sorted `rows` of `distances`, whose `classes` are numbered from 0 without gaps."""
    count, class_count, random = len(rows), int(classes.max()) + 1, np.random.default_rng(0)
    partition_count, block_count = (1, 1) if count <= _MAX_EXACT_COUNT else (_PARTITION_COUNT, -(-count // _BLOCK_SIZE))
    own_outputs = np.full(count, -np.inf)
    # The highest outputs for other classes in each partition. The rest count as 0, so no array is n × classes.
    top_shape = count, partition_count, min(_TOP_CLASS_COUNT, class_count)
    top_outputs, top_classes = np.zeros(top_shape, np.float32), np.full(top_shape, -1, np.int32)
    for partition in range(partition_count):
        for block_index, block_rows in enumerate(distances.partition_rows(rows, block_count, random)):
            progress("Checking labels", partition * block_count + block_index, partition_count * block_count)
            block = rows.searchsorted(block_rows)
            block_classes, columns = np.unique(classes[block], return_inverse=True)
            outputs = _regress_leave_one_out(distances.compute_matrix(block_rows, block_rows), columns)
            own = np.arange(len(block)), columns
            # A block may lack most of an image's class, so the highest output counts, and not the mean.
            own_outputs[block] = np.maximum(own_outputs[block], outputs[own])
            outputs[own] = -np.inf
            top_columns = np.argsort(-outputs, axis=1)[:, : min(top_shape[2], len(block_classes) - 1)]
            target = block, partition, slice(top_columns.shape[1])
            top_outputs[target], top_classes[target] = (
                np.take_along_axis(outputs, top_columns, 1),
                block_classes[top_columns],
            )
    other_outputs, other_classes = _sum_by_class(top_outputs.reshape(count, -1), top_classes.reshape(count, -1))
    other_outputs /= partition_count
    return _build_predictions(own_outputs, other_outputs, other_classes, classes)


def _build_predictions(
    own_outputs: Float64Array, other_outputs: Float64Array, other_classes: NDArray[np.int32], classes: IndexArray
) -> ClassPredictions:
    """Return the predictions from `own_outputs` (n,), and from `other_outputs` (n, k) for `other_classes` (n, k)."""
    count, class_count = len(classes), int(classes.max()) + 1
    offsets = _compute_class_offsets(own_outputs, classes)
    own_logits, other_logits = own_outputs - offsets[classes], other_outputs - offsets[other_classes]
    unlisted_counts = class_count - 1 - np.isfinite(other_outputs).sum(axis=1)
    probabilities = np.empty((len(_SOFTMAX_SCALES), count))
    for index, scale in enumerate(_SOFTMAX_SCALES):
        own_weights, other_weights = np.exp(scale * own_logits), np.exp(scale * other_logits).sum(axis=1)
        probabilities[index] = own_weights / (own_weights + other_weights + unlisted_counts)
    best = np.arange(count), other_outputs.argmax(axis=1)
    best_classes = np.where(other_classes[best] < 0, classes, other_classes[best])
    return ClassPredictions(own_outputs, other_outputs[best].clip(0), best_classes, probabilities)


def _sum_by_class(outputs: Float32Array, classes: NDArray[np.int32]) -> tuple[Float64Array, NDArray[np.int32]]:
    """Sort each row by class, and sum a class's `outputs` in its first column. Its others, and class −1, are −∞."""
    order = classes.argsort(axis=1)
    sums, classes = np.take_along_axis(outputs, order, 1).astype(np.float64), np.take_along_axis(classes, order, 1)
    for column in range(classes.shape[1] - 1, 0, -1):
        is_repeat = classes[:, column] == classes[:, column - 1]
        sums[is_repeat, column - 1] += sums[is_repeat, column]
        sums[is_repeat, column] = -np.inf
    sums[classes < 0] = -np.inf
    return sums, classes


def _compute_class_offsets(own_outputs: Float64Array, classes: IndexArray) -> Float64Array:
    """Return the offset of each class's logit, so that a low output is less suspicious in a class where it is usual."""
    deviation_sums = np.bincount(classes, own_outputs - own_outputs.mean())
    return np.asarray(_OFFSET_FACTOR * deviation_sums / (np.bincount(classes) + _OFFSET_PRIOR_COUNT), np.float64)


def _regress_leave_one_out(matrix: Float32Array, classes: IndexArray) -> Float32Array:
    """Return each image's outputs (n, classes) from a regression on the others. `matrix` has their distances."""
    matrix /= max(float(np.median(matrix[::7])), 1e-3)
    has_conflicting_copy = ((matrix < _MAX_COPY_DISTANCE) & (classes[:, None] != classes)).any(axis=1)
    kernel = np.exp(-matrix)
    kernel[np.diag_indices_from(kernel)] += np.where(has_conflicting_copy, _UNTRUSTED_RIDGE, _RIDGE)
    inverse = np.linalg.inv(kernel)
    targets = (classes[:, None] == np.arange(classes.max() + 1)).astype(np.float32)
    residuals = inverse @ (targets - targets.mean(axis=0)) / inverse.diagonal()[:, None]
    return np.asarray((targets - residuals).clip(-1, 2), np.float32)
