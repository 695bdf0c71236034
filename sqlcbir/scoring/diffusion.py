"""Diffusion re-ranking on a k-nearest-neighbor graph, and query-adaptive channel weights.

With the symmetrically normalized affinity matrix A, the query's weight diffuses as (I − αA)⁻², which favors the images
that are connected to the query by many short paths.
"""

import numpy as np
from scipy import sparse

from sqlcbir.arrays import Float64Array, IndexArray

NEIGHBOR_COUNT = 12
_LOCAL_SCALE_RANK = 5  # An image's local scale is its distance to the neighbor of this rank.
_ALPHA = 0.945
_ITERATION_COUNT = 60  # Longer paths carry little weight.
_SEED_COUNT = 10
_EPSILON = 1e-9

# The number of top matches from which the channel boosts are estimated.
TOP_MATCH_COUNT = 16
# A channel's contrast is the mean distance from a top match to its near ranks, divided by that to its far ranks. The
# first two ranks are skipped, because a copy or a burst shot is an outlier on every channel.
_NEAR_RANKS, _FAR_RANKS = slice(2, 6), slice(30, 60)
_NOISE_DISTANCE = 0.02  # Smaller distances are not discriminative.
# Per channel: the contrast below which its boost rises, and its base boost. Typical photos have a contrast of about
# 0.75. Along a path in the graph, shape similarity drifts from the subject less than color similarity does.
_BOOST_PARAMETERS = {"color": (0.61, 0.88), "structure": (0.6, 1.25), "texture": (0.6, 1), "layout": (0.5, 0.9)}
_DEFAULT_BOOST_PARAMETERS = 0.6, 1
_BOOST_EXPONENT = 5


def compute_channel_boost(channel: str, distances: Float64Array) -> float:
    """Return a multiplier for the weight of `channel`, from its (top_match_count, image_count) `distances`."""
    if distances.shape[1] < _FAR_RANKS.stop:
        return 1.0
    sorted_distances = np.sort(np.partition(distances, _FAR_RANKS.stop - 1)[:, : _FAR_RANKS.stop]) + _NOISE_DISTANCE
    contrast = float(
        np.mean(sorted_distances[:, _NEAR_RANKS].mean(axis=1) / sorted_distances[:, _FAR_RANKS].mean(axis=1))
    )
    contrast_threshold, base_boost = _BOOST_PARAMETERS.get(channel, _DEFAULT_BOOST_PARAMETERS)
    return base_boost * max(1, contrast_threshold / contrast) ** _BOOST_EXPONENT


def compute_diffusion_scores(
    neighbor_indices: IndexArray, distances: Float64Array, query_distances: Float64Array
) -> Float64Array:
    """Return a diffusion score in [0, 1] for each of n images.

    `neighbor_indices` and `distances` are (n, neighbor_count), in ascending order of distance. `query_distances` is
    (n,).
    """
    if len(query_distances) < 2:
        return np.ones(len(query_distances))
    affinities, degrees = _build_affinity_matrix(neighbor_indices, distances)
    seeds = np.argsort(query_distances, kind="stable")[:_SEED_COUNT]
    term = np.zeros(len(query_distances))
    term[seeds] = (query_distances[seeds] + _NOISE_DISTANCE) ** -8
    scores = term.copy()
    for path_length in range(1, _ITERATION_COUNT):
        term = _ALPHA * (affinities @ term)
        scores += (path_length + 1) * term
    # Penalize hubs, which would otherwise score high for every query.
    scores /= degrees**0.2
    return np.asarray(scores / scores.max())


def _build_affinity_matrix(
    neighbor_indices: IndexArray, distances: Float64Array
) -> tuple[sparse.csr_array, Float64Array]:
    """Return the normalized affinity matrix A, and each image's degree before normalization."""
    image_count, neighbor_count = neighbor_indices.shape
    # Gaussian kernel with local scaling: dense and sparse regions get comparable weights, and edges that leave a small,
    # dense cluster get low ones.
    local_scales = distances[:, min(_LOCAL_SCALE_RANK, neighbor_count) - 1] + _NOISE_DISTANCE / 4
    edge_weights = np.exp(-4 * distances**2 / (local_scales[:, None] * local_scales[neighbor_indices]))
    directed = sparse.csr_array(
        (edge_weights.ravel(), neighbor_indices.ravel(), np.arange(image_count + 1) * neighbor_count),
        (image_count, image_count),
    )
    # An edge between mutual neighbors has four times the weight.
    symmetric = (directed + directed.T) / 4 + directed.minimum(directed.T) / 2
    degrees = symmetric.sum(axis=1) + _EPSILON
    return sparse.csr_array(symmetric.multiply(degrees[:, None] ** -0.5).multiply(degrees**-0.5)), degrees
