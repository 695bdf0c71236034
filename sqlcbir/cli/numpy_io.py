"""Read NumPy .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from sqlcbir.errors import CbirError, OptionError


@contextmanager
def load_arrays(path: str) -> Iterator[Mapping[str, Any]]:
    """Yield a lazy mapping of name to array for the file at `path`. An .npy file's array is named "vectors"."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            yield {"vectors": loaded} if isinstance(loaded, np.ndarray) else loaded
    except CbirError:
        raise
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError(
            f"{path} is damaged, is not a NumPy file, or holds Python objects, which could run code and are not read. "
            "Save numbers and text with numpy.savez; convert paths to text with numpy.array(paths, dtype=str)."
        ) from error
