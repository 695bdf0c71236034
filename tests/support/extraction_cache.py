"""Caches the features and keypoints that ingest computes, because many tests ingest the same synthetic images.

The cache is keyed by the decoded pixels. `sqlcbir.features`, and so every query, does not use it.
"""

import hashlib

import pytest

import sqlcbir.models.features  # noqa: F401 - It must bind the uncached function.
from sqlcbir.descriptors import extract
from sqlcbir.extractors import builtin


def cache_by_pixels(function):
    """Return a memoized `function`, which maps a uint8 array to bytes."""
    results = {}

    def get_result(pixels):
        key = pixels.shape, hashlib.sha256(pixels.tobytes()).digest()
        if key not in results:
            results[key] = function(pixels)
        return results[key]

    return get_result


@pytest.fixture(scope="session", autouse=True)
def _cached_extraction():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(extract, "extract_features", cache_by_pixels(extract.extract_features))
        monkeypatch.setattr(builtin, "extract_keypoints", cache_by_pixels(builtin.extract_keypoints))
        yield
