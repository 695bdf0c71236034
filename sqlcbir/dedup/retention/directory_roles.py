"""Classifies the directories above a file: its library's root, bundles that other programs refer to, and backups."""

import os
import re
from collections.abc import Callable, Container

from sqlcbir.filesystem.ignore_patterns import is_in_photo_library
from sqlcbir.filesystem.paths import (
    encode_stored_path,
    find_common_stored_directory,
    get_prefix_bounds,
    is_within_directory,
    iterate_ancestors,
    to_absolute_path,
)
from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_directories
from sqlcbir.store.queries import load_query

# Below an ingested directory, any name with an extension is a bundle, except for the extensions of renamed copies.
_HAS_EXTENSION = re.compile(r".+\.(?!(old|new|orig|bak|backup|copy|tmp)$)[a-z][a-zA-Z0-9-]+", re.DOTALL)
# A reverse-DNS name, as of Android's app directories, has no extension: it starts with a top-level domain.
_REVERSE_DNS_NAME = re.compile(
    r"(com|org|net|edu|gov|io|co|me|im|tv|app|dev|ch|cn|de|fr|jp|kr|nl|ru|uk|us)(\.[a-zA-Z]\w*)+", re.ASCII
)
# At or above an ingested directory, a dot is more often in a user's or a host's name, so only these count.
_KNOWN_BUNDLE = re.compile(
    r".+\.(app|bundle|framework|plugin|rtfd|pages|key|numbers|textbundle|scriv|epub|graffle|xcassets|imageset"
    r"|cocatalog|fcpbundle|imovielibrary|musiclibrary|tvlibrary)",
    re.IGNORECASE | re.DOTALL,
)
# Browsers save a page's images in "page_files" or a translation of it, and editors in "page.assets".
_ASSET_DIRECTORY = re.compile(r"(.+)[_.-][^\W\d_]+", re.DOTALL)
_DOCUMENT_EXTENSIONS = ("html", "htm", "xhtml", "md", "ipynb", "qmd", "rmd", "tex")
_BACKUP_NAME = re.compile(
    r"""back[ _-]?up | snapshot | time[ _-]?(machine|shift) | file[ _-]?history
    | sicherung | sauvegarde | respaldo | seguridad | kerhetskopi | zapasow | 备份 | 備份 | バックアップ | резерв
    | (?<![a-z])(bak|bkp|bkup)(?![a-z]) | ^(hourly|daily|weekly|monthly|yearly|alpha|beta|gamma)[._-]\d | ^@GMT-""",
    re.IGNORECASE | re.VERBOSE,
)
_FIRST_DIRECTORY = re.compile(r"/?(\.\./)*([^/]+/)?")


def find_bundle(directory: str, root: str, list_directory: Callable[[str], Container[str]]) -> str | None:
    """Return the name of the bundle that is or contains `directory`, or None.

    `root` is the ingested directory that contains it. `list_directory` returns the file names in a directory.
    """
    for ancestor in iterate_ancestors(directory):
        parent, name = os.path.split(ancestor)
        is_below_root = is_within_directory(parent, root)
        if (
            _KNOWN_BUNDLE.fullmatch(name)
            or is_in_photo_library(name)
            or (is_below_root and _HAS_EXTENSION.fullmatch(name) and not _REVERSE_DNS_NAME.fullmatch(name))
        ):
            return name
        if (match := _ASSET_DIRECTORY.fullmatch(name)) and (is_below_root or ancestor == root):
            siblings = list_directory(parent)
            if any(f"{match[1]}.{extension}" in siblings for extension in _DOCUMENT_EXTENSIONS):
                return name
    return None


def count_backup_directories(path: str) -> int:
    """Return how many directories above the file `path` are named like a backup or a snapshot.

    Compare the counts of two files: the directories that contain both then cancel out.
    """
    return sum(bool(_BACKUP_NAME.search(name)) for name in os.path.dirname(path).split(os.sep))


class LibraryRoots:
    """The ingested directories of `database`. Use it on the connection's thread."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._roots = sorted(
            (to_absolute_path(path, self._database.directory) for path in read_directories(database)), key=len
        )

    def count_library_backup_directories(self, path: str) -> int:
        """Return the fewest backup directories at or above any ingested directory, including that of the file `path`.

        A library that is entirely on a drive named "Backup" gives 1, so its files do not count as backups.
        """
        return min(count_backup_directories(root + os.sep) for root in (*self._roots, self.find_root(path)))

    def find_root(self, path: str) -> str:
        """Return the outermost ingested directory that contains the absolute `path`.

        A file that was ingested by name, or in format 1 or 2, has none. Its root is then the deepest directory that
        contains it and every stored file whose path starts with the same directory.
        """
        if root := next((root for root in self._roots if is_within_directory(path, root)), None):
            return root
        stored_path = encode_stored_path(path, self._database.directory)
        prefix = _FIRST_DIRECTORY.match(stored_path)
        if prefix is None or prefix[2] is None:
            return os.path.dirname(path)
        ((first, last),) = self._database.fetch_rows(
            load_query("trash", "select_path_range"), get_prefix_bounds(prefix[0])
        )
        paths = [stored_path, first or stored_path, last or stored_path]
        return to_absolute_path(find_common_stored_directory(min(paths), max(paths)), self._database.directory)
