"""Distances between stored images, and the ways to use them whose cost is linear in the number of images."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from sqlcbir.arrays import Float32Array, IndexArray, Int64Array
from sqlcbir.scoring.blend import ExampleSet
from sqlcbir.search.blend_features import BlendFeatures
from sqlcbir.search.feature_index import gather_rows

_NEIGHBOR_COUNT = 15
_MAX_REFERENCE_COUNT = 1000
_PIVOT_COUNT, _COMPONENT_COUNT = 32, 3
_QUERY_BATCH_SIZE = 256


class ImageDistances:
    """1 − the `blend` similarity, among the images with the sorted `ids`. A row is an index into `ids`."""

    def __init__(self, features: BlendFeatures, ids: Int64Array) -> None:
        self._arrays, self._weights = gather_rows(features.chunks, ids, features.array_names), features.weights
        self.ids = ids

    def compute_matrix(self, query_rows: IndexArray, rows: IndexArray) -> Float32Array:
        """Return the distances as (len(query_rows), len(rows))."""
        matrix = np.empty((len(query_rows), len(rows)), np.float32)
        # The queries of one batch stay in the CPU cache.
        for start in range(0, len(query_rows), _QUERY_BATCH_SIZE):
            batch = slice(start, start + _QUERY_BATCH_SIZE)
            queries = {name: array[query_rows[batch]] for name, array in self._arrays.items()}
            for array in queries.values():
                array.flags.writeable = False  # As stored rows are; otherwise the kernels are compiled again.
            matrix[batch] = ExampleSet(queries, self._weights, False).compute_distances(self._arrays, rows)[0]
        return matrix

    def measure_neighbor_distances(self, query_rows: IndexArray, rows: IndexArray) -> Float32Array:
        """Return the mean distance from each of `query_rows` to its nearest others in a seeded sample of `rows`."""
        if len(rows) > _MAX_REFERENCE_COUNT:
            rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_REFERENCE_COUNT, replace=False))
        neighbor_count, means = min(_NEIGHBOR_COUNT, len(rows) - 1), []
        for batch in map(np.array, batched(query_rows.tolist(), _QUERY_BATCH_SIZE)):
            matrix = self.compute_matrix(batch, rows)
            matrix[batch[:, None] == rows] = np.inf
            means.append(np.partition(matrix, neighbor_count - 1)[:, :neighbor_count].mean(axis=1))
        return np.concatenate(means)

    def partition_rows(self, rows: IndexArray, block_count: int, random: np.random.Generator) -> Iterator[IndexArray]:
        """Yield `block_count` equally large blocks of similar images: the leaves of a random projection tree.

        A node projects its images' distances to some pivots on a random mix of their principal components.
        """
        if block_count == 1:
            yield np.sort(rows)
            return
        profiles = self.compute_matrix(random.choice(rows, _PIVOT_COUNT), rows)
        profiles -= profiles.mean(axis=0)
        profiles -= profiles.mean(axis=1, keepdims=True)
        components = np.linalg.eigh(profiles @ profiles.T)[1][:, -_COMPONENT_COUNT:]
        order = np.argsort(components @ random.standard_normal(_COMPONENT_COUNT) @ profiles, kind="stable")
        left_count = block_count // 2
        left_rows, right_rows = np.split(rows[order], [len(rows) * left_count // block_count])
        yield from self.partition_rows(left_rows, left_count, random)
        yield from self.partition_rows(right_rows, block_count - left_count, random)
