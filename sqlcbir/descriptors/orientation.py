"""The eight orientations of an image: the rotations and reflections of the dihedral group D4."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

# The transform that maps the query to the match. Rotations are clockwise, and are applied after mirroring.
ORIENTATIONS = (
    "upright",
    "turned 90",
    "turned 180",
    "turned 270",
    "mirrored",
    "mirrored and turned 90",
    "flipped",
    "mirrored and turned 270",
)


def apply_orientation[Scalar: np.generic](grid: NDArray[Scalar], orientation: int) -> NDArray[Scalar]:
    """Return a view of `grid` (rows, columns, …) transformed by `orientation`, an index into `ORIENTATIONS`."""
    return np.rot90(grid[:, ::-1] if orientation >= 4 else grid, -(orientation % 4))


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    """Return the PIL `image` transformed by `orientation`, as `apply_orientation` does for an array."""
    from PIL.Image import Transpose

    methods = "ROTATE_270 ROTATE_180 ROTATE_90 FLIP_LEFT_RIGHT TRANSVERSE FLIP_TOP_BOTTOM TRANSPOSE".split()  # noqa: SIM905
    return image.transpose(Transpose[methods[orientation - 1]]) if orientation else image


def invert_orientation(orientation: int) -> int:
    """Return the inverse of `orientation`. Each reflection is self-inverse."""
    return orientation if orientation >= 4 else -orientation % 4
