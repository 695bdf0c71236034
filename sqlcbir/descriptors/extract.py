"""Entry point of feature extraction: a decoded image to its features blob."""

from sqlcbir.arrays import UInt8Array
from sqlcbir.descriptors.centroids import compute_centroid_distances
from sqlcbir.descriptors.channels.extract import extract_channels
from sqlcbir.descriptors.fingerprint import extract_fingerprint
from sqlcbir.descriptors.histogram import encode_histogram
from sqlcbir.descriptors.palette import extract_palette
from sqlcbir.descriptors.segmentation import find_regions
from sqlcbir.descriptors.serialization import blob


def extract_features(pixels: UInt8Array) -> bytes:
    """Return the features blob, without optional channels, of the RGB thumbnail `pixels` (rows, columns, 3)."""
    regions, centroids = find_regions(pixels), compute_centroid_distances(pixels)
    return blob.assemble_blob(
        extract_channels(pixels, regions, centroids),
        regions.colors,
        regions.area_fractions,
        centroids,
        extract_palette(pixels),
        extract_fingerprint(pixels),
        encode_histogram(pixels),
    )
