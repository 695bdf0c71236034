"""Sparse random projection, to distinguish cheaply between images with near-equal fingerprints, such as forms."""

import numpy as np

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation
from sqlcbir.imaging.full_resolution import HighResImage

PROJECTION_SIZE = 4096
_SIDE = 256  # At this size, two digits in a document still have different shapes.
# NumPy guarantees that the `RandomState` stream never changes.
_SIGNS = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (_SIDE**2 // PROJECTION_SIZE, PROJECTION_SIZE))


class RandomProjector:
    """Projects the difference between an image and `reference` to `PROJECTION_SIZE` dimensions (CountSketch).

    Each component sums 16 pixels with random signs, which approximately preserves Euclidean distances. Among many
    similar images, the copies of an image therefore have the nearest projections.
    """

    def __init__(self, reference: HighResImage) -> None:
        self._reference = _extract_plane(reference)

    def project_image(self, image: HighResImage) -> Float32Array:
        """Return the projection of `image`, in the orientation that best matches the reference."""
        plane = _extract_plane(image)
        oriented_planes = [apply_orientation(plane, orientation) for orientation in range(len(ORIENTATIONS))]
        aligned = min(
            oriented_planes,
            key=lambda oriented: float(np.square(oriented[1::3, 1::3] - self._reference[1::3, 1::3]).sum()),
        )
        return np.asarray(((aligned - self._reference).reshape(_SIGNS.shape) * _SIGNS).sum(axis=0))


def _extract_plane(image: HighResImage) -> Float32Array:
    """Return luma plus weighted alpha, upright, with shape (`_SIDE`, `_SIDE`)."""
    luma, opacity = (
        np.asarray(band, np.float32)
        for band in image.exif_orientation.make_upright(image.resize_to_square(_SIDE)).split()
    )
    return np.asarray(luma + 0.4 * opacity, np.float32)
