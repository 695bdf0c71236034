"""Name patterns of the system and application files that ingest ignores, and reports as `litter`."""

import os
import re
from collections.abc import Callable

from sqlcbir.filesystem.paths import TRASH_DIRECTORY_NAME

_REGEX_FLAGS = re.VERBOSE | re.IGNORECASE | re.DOTALL
# Trash directories, indexes, snapshots and preview caches. Other hidden directories may contain photos.
_SYSTEM_NAMES = rf"""
    \._.* | \.DS_Store | \.localized | \.AppleDouble | __MACOSX | \.Spotlight-V100 | \.fseventsd
    | \.TemporaryItems | \.DocumentRevisions-V100 | \.Trash(es|-\d+)? | \.(trashed|pending)-\d+-.*
    | Thumbs\.db | ehthumbs\.db | desktop\.ini | \$RECYCLE\.BIN | System\ Volume\ Information
    | @eaDir | \#recycle | \#snapshot | @Recycle | @Recently-Snapshot | \.@__thumb | \.snapshots? | \.zfs
    | lost\+found | \.thumbnails | \.picasaoriginals | \.dtrash | \.stversions | \.dropbox\.cache
    | \.git | \.ipynb_checkpoints | {re.escape(TRASH_DIRECTORY_NAME)}
"""
# Apple Photos, iPhoto, Aperture and Lightroom libraries contain both originals and preview directories.
_PHOTO_LIBRARY_NAME = re.compile(
    r".*\.(photos?library|migratedphotolibrary|aplibrary|migratedaplibrary|lrlibrary)", _REGEX_FLAGS
)
_LIBRARY_INTERNAL_NAMES = (
    "resources | private | internal | external | scopes | database | thumbnails | previews | proxies"
)
_LIGHTROOM_PREVIEWS = r".*\.lrdata | .*\.lrcat-data"

is_system_file = re.compile(f"{_SYSTEM_NAMES} | {_LIGHTROOM_PREVIEWS}", _REGEX_FLAGS).fullmatch
_is_library_system_file = re.compile(f"{_SYSTEM_NAMES} | {_LIBRARY_INTERNAL_NAMES}", _REGEX_FLAGS).fullmatch


def get_system_file_matcher(directory: str) -> Callable[[str], object]:
    """Return a predicate that is truthy for the names to ignore in `directory`.

    Lightroom's internal directories are one level below the root of its library.
    """
    parent, name = os.path.split(directory)
    is_library = _PHOTO_LIBRARY_NAME.fullmatch(name) or parent.lower().endswith(".lrlibrary")
    return _is_library_system_file if is_library else is_system_file


def is_in_trash(path: str) -> bool:
    """Return True if the absolute `path` is a trash directory or is below one. Symbolic links are not resolved."""
    return TRASH_DIRECTORY_NAME in path.lower().split(os.sep)


def is_in_photo_library(path: str) -> bool:
    """Return True if a photo application manages the file at `path`, so that deleting it would corrupt a library."""
    return any(map(_PHOTO_LIBRARY_NAME.fullmatch, path.split(os.sep)))
