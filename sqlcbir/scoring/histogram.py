"""The L1 and squared L2 distances of Sun and Wu, between color histograms of unit norm."""

import reprlib

import numpy as np

from sqlcbir.descriptors.histogram import MAX_BIN_COUNT, decode_histogram_into, get_dropped_bits
from sqlcbir.descriptors.serialization.blob import is_valid_blob, view_histogram
from sqlcbir.errors import OptionError
from sqlcbir.jit import kernel
from sqlcbir.validation import parse_integer


def parse_settings(kind: object = "l1", bins: object = MAX_BIN_COUNT) -> tuple[int, int, int]:
    """Validate `kind` ("l1" or "l2") and `bins`. Return the exponent, and the green and blue bits to drop."""
    name = str(kind).strip().lower()
    if name not in ("l1", "l2"):
        raise OptionError(f"Expected 'l1' or 'l2' for the histogram distance, got {reprlib.repr(kind)}.")
    return int(name[1]), *get_dropped_bits(parse_integer(bins, "bins", 1))


@kernel(nogil=False, fastmath={"reassoc"})
def compute_pair_distance(first: bytes, second: bytes, settings: tuple[int, int, int]) -> float:
    """Return Σ |h1 − h2| ** power for two blobs, or NaN if a blob or its histogram is invalid.

    `settings` comes from `parse_settings`.
    """
    power, green_shift, blue_shift = settings
    first_histogram, second_histogram = np.zeros((2, MAX_BIN_COUNT >> green_shift >> blue_shift), np.float32)
    for features, histogram in ((first, first_histogram), (second, second_histogram)):
        if not (
            is_valid_blob(features)
            and decode_histogram_into(view_histogram(features), green_shift, blue_shift, histogram)
        ):
            return np.nan
    total = 0.0
    for index in range(len(first_histogram)):
        delta = np.float64(abs(first_histogram[index] - second_histogram[index]))
        total += delta * delta if power == 2 else delta
    return total
