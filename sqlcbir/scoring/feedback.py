"""Relevance feedback: combines distances to positive and negative examples with color, sketch and text similarities."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from sqlcbir.arrays import Float64Array
from sqlcbir.descriptors.channels.registry import MEAN_UNRELATED_DISTANCE
from sqlcbir.jit import kernel

_EPSILON = 1e-12


def compute_feedback_scores(
    positive_distances: Float64Array,
    negative_distances: Float64Array,
    components: Sequence[tuple[float, Float64Array]],
) -> Float64Array:
    """Return a score in [0, 1] per image. Both distance arrays are (example_count, image_count).

    `components` holds (weight, similarities) pairs, and the positive examples together get the remaining weight. A
    single positive example alone yields its `blend` similarity. Negative examples multiply the odds of the score by
    (their distance / the distance of an unrelated image) ** (3/4).
    """
    terms = (
        [(1 - sum(weight for weight, _ in components), 1 - _compute_soft_min(positive_distances)), *components]
        if len(positive_distances)
        else components
    )
    base_scores = (
        terms[0][1] if len(terms) == 1 else reduce(np.add, [weight * similarity for weight, similarity in terms])
    )
    return (
        _apply_negative_feedback(base_scores, _compute_soft_min(negative_distances))
        if len(negative_distances)
        else base_scores
    )


@kernel()
def _apply_negative_feedback(base_scores: Float64Array, distances: Float64Array) -> Float64Array:
    """Return `base_scores` with their odds multiplied by (`distances` / `MEAN_UNRELATED_DISTANCE`) ** (3/4)."""
    scores = np.empty(len(base_scores))
    for index in range(len(scores)):
        root = np.sqrt(distances[index] / MEAN_UNRELATED_DISTANCE)
        scaled_score = base_scores[index] * root * np.sqrt(root)
        scores[index] = scaled_score / max(scaled_score + (1 - base_scores[index]), _EPSILON)
    return scores


@kernel()
def _compute_soft_min(distances: Float64Array) -> Float64Array:
    """Return the power mean with exponent −4 over the examples of the (example_count, image_count) `distances`.

    It approximates the minimum, and more closely when several examples are near the image.
    """
    if len(distances) == 1:
        return distances[0]  # type: ignore[no-any-return]
    # Uses squares and square roots, because a general power is many times slower.
    totals = np.zeros(distances.shape[1])
    for example in range(len(distances)):
        for index in range(len(totals)):
            square = max(distances[example, index], _EPSILON) ** 2
            totals[index] += 1 / (square * square)
    for index in range(len(totals)):
        totals[index] = 1 / np.sqrt(np.sqrt(totals[index] / len(distances)))
    return totals
