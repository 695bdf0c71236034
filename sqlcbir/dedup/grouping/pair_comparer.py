"""Compares many pairs of stored images by their thumbnails, in child processes and through the comparison cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain
from typing import NamedTuple

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache
from sqlcbir.dedup.grouping.process_pool import WORKER_COUNT, ProcessPool
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.filesystem.source_files import SourceFile

# A child takes as long to start as this many comparisons, which also compile the kernels that it loads.
_LOCAL_PAIR_COUNT = 150
# The pairs of a chunk share one query, one message to a child, and the decode of an image that is in several of them.
_MAX_CHUNK_SIZE = 16

type _LoadedPair[Hint] = tuple[StoredImage, StoredImage, Hint]


class ComparisonMethod[Hint, Result](NamedTuple):
    """How to compare two images and cache the result. A hint is a further argument that differs between pairs."""

    cache_kind: str
    result_type: type[Result]
    compare: Callable[[StoredImage, StoredImage, Hint], Result]  # It must be picklable.
    encode_inputs: Callable[[StoredImage, StoredImage, Hint], bytes]  # All that the result depends on but the files.
    is_valid: Callable[[Result], bool] = lambda _: True  # Checks a cached result.


class PairComparer[Hint, Result]:
    """Applies `method` to pairs of image ids. Only the connection's thread may use it, and must close it."""

    def __init__(self, loader: ImageLoader, cache: ComparisonCache, method: ComparisonMethod[Hint, Result]) -> None:
        self._loader, self._cache, self._method = loader, cache, method
        self._pool, self._computed_count = ProcessPool(), 0

    def compare_pairs(self, pairs: Sequence[tuple[int, int, Hint]]) -> Iterator[Result | None]:
        """Yield the result of each of `pairs`, which are two image ids and a hint. It is None if a row is missing."""
        chunk_size = min(_MAX_CHUNK_SIZE, max(1, math.ceil(len(pairs) / (4 * WORKER_COUNT))))
        chunks = map(self._load_chunk, batched(pairs, chunk_size, strict=False))
        for results in map_in_threads(self._compare_chunk, chunks, max(1, min(WORKER_COUNT, len(pairs)))):
            self._cache.write_periodically()
            yield from results

    def close(self) -> None:
        """Terminate the child processes."""
        self._pool.close()

    def _load_chunk(self, pairs: Sequence[tuple[int, int, Hint]]) -> list[_LoadedPair[Hint] | None]:
        image_ids = set(chain.from_iterable(pair[:2] for pair in pairs))
        images = {image.id: image for image in self._loader.fork().load_images(image_ids)}
        return [
            (images[first_id], images[second_id], hint) if first_id in images and second_id in images else None
            for first_id, second_id, hint in pairs
        ]

    def _compare_chunk(self, pairs: list[_LoadedPair[Hint] | None]) -> list[Result | None]:
        kind, result_type, compare, encode_inputs, is_valid = self._method
        results: list[Result | None] = [
            self._cache.get_result(kind, *pair[:2], result_type, encode_inputs(*pair), is_valid) if pair else None
            for pair in pairs
        ]
        uncached_pairs = {index: pair for index, pair in enumerate(pairs) if pair and results[index] is None}
        if not uncached_pairs:
            return results
        arguments = compare, list(uncached_pairs.values())
        is_local = self._computed_count < _LOCAL_PAIR_COUNT
        self._computed_count += len(uncached_pairs)
        outputs = _run_comparisons(*arguments) if is_local else self._pool.call_function(_run_comparisons, *arguments)
        for (index, (first, second, hint)), output in zip(uncached_pairs.items(), outputs, strict=True):
            results[index], first.file, second.file = output
            self._cache.add_result(kind, first, second, results[index], encode_inputs(first, second, hint))
        return results


def _run_comparisons[Hint, Result](
    compare: Callable[[StoredImage, StoredImage, Hint], Result], pairs: list[_LoadedPair[Hint]]
) -> list[tuple[Result, SourceFile | None, SourceFile | None]]:
    """Return the result of `compare` for each of `pairs`, which share a loader, with the files of both images.

    It may run in a child process, where the parent does not see that a failed read has cleared an image's `file`.
    """
    try:
        return [(compare(first, second, hint), first.file, second.file) for first, second, hint in pairs]
    finally:
        pairs[0][0].release_decodes()
