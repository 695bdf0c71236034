"""Finds the photos for which another program stores tags or edits, in a catalogue or in a subdirectory's sidecar."""

import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from sqlcbir.filesystem.paths import casefold_path, escape_file_name
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.imaging.formats import detect_format_from_name, is_video_name
from sqlcbir.store.queries import load_query

_CATALOGUE_QUERIES = {
    ".lrcat": load_query("catalogues", "select_lightroom_files"),
    "digikam4.db": load_query("catalogues", "select_digikam_files"),
    ".cocatalogdb": load_query("catalogues", "select_capture_one_files"),
}
_CATALOGUE_SUFFIXES = tuple(_CATALOGUE_QUERIES)
_PICASA_NAMES = (".picasa.ini", "picasa.ini")
# A section is named after a file. Picasa writes these two keys for photos that the user has not touched.
_PICASA_SECTION = re.compile(r"^\[(.+)\]\n(?:(?:backuphash|IIDLIST_.*)=.*\n|\n)*+[^\[]", re.MULTILINE)
_ANY_DIRECTORY = ""


class CatalogueIndex:
    """The photos that the files of one library describe. Call `add_file` for each of those files."""

    def __init__(self, file_resolver: SourceFileResolver) -> None:
        self._file_resolver = file_resolver
        # The key is a directory's name and a stem, because a catalogue may have the paths of another computer.
        self._catalogue_paths = defaultdict[tuple[str, str], list[str]](list)
        self._sidecar_paths = defaultdict[tuple[str, str], list[str]](list)  # By a photo's directory and name.
        self._unreadable_paths: list[str] = []

    def add_file(self, path: str, name: str) -> None:
        """Index the file `name` at the absolute `path` if it is a catalogue or a sidecar."""
        if (folded_name := name.lower()).startswith("._"):  # An AppleDouble file.
            return
        if folded_name.endswith(_CATALOGUE_SUFFIXES) or folded_name in _PICASA_NAMES:
            try:
                for directory, photo_name in self._read_catalogue(path, folded_name):
                    self._catalogue_paths[_make_key(str(directory or ""), str(photo_name))].append(path)
            except OSError, sqlite3.Error:
                self._unreadable_paths.append(path)
        elif name.count(".") > 1 and not _is_media_name(name):
            # As .comments/a.jpg.xml and CaptureOne/Settings/a.jpg.cos describe a.jpg.
            prefixes = (name[: dot.start()] for dot in re.finditer(r"\.", name))
            if photo_name := next(filter(_is_media_name, prefixes), ""):
                parent = os.path.dirname(os.path.dirname(path))
                for directory in parent, os.path.dirname(parent):
                    self._sidecar_paths[directory, casefold_path(photo_name)].append(path)

    def find_sources(self, path: str) -> list[str]:
        """Return the paths of the catalogues and sidecars that may describe the photo at the absolute `path`."""
        directory, name = os.path.split(path)
        keys = _make_key(directory, name), _make_key(_ANY_DIRECTORY, name)
        sidecar_paths = [
            sidecar_path
            for sidecar_path in self._sidecar_paths.get((directory, casefold_path(name)), ())
            if not os.path.lexists(os.path.join(os.path.dirname(sidecar_path), name))
        ]
        catalogue_paths = [catalogue_path for key in keys for catalogue_path in self._catalogue_paths.get(key, ())]
        return [*catalogue_paths, *sidecar_paths, *self._unreadable_paths]

    def find_keep_reason(self, path: str) -> str | None:
        """Return the first result of `find_sources` as a reason to retain the photo, or None."""
        if not (sources := self.find_sources(path)):
            return None
        name = escape_file_name(os.path.basename(sources[0]))
        if sources[0] in self._unreadable_paths:
            return f"it may be in the catalogue {name}, which cannot be read; close its program, or move it elsewhere"
        return f"another program may have its tags or edits in {name}"

    def _read_catalogue(self, path: str, folded_name: str) -> list[tuple[object, object]]:
        """Return the directory and the name of each photo. Raise `OSError` or `sqlite3.Error` on failure."""
        journals = [f"{os.path.realpath(path)}-{suffix}" for suffix in ("wal", "journal")]
        if isinstance(self._file_resolver.check_path(path), str) or any(
            os.path.exists(journal) and os.path.getsize(journal) for journal in journals
        ):
            raise OSError(f"{path} may not be opened, or is in use.")
        if folded_name in _PICASA_NAMES:
            text = Path(path).read_text("utf-8-sig", "replace")
            return [(os.path.dirname(path), name) for name in _PICASA_SECTION.findall(text)]
        sql = next(sql for suffix, sql in _CATALOGUE_QUERIES.items() if folded_name.endswith(suffix))
        # An immutable connection takes no lock and creates no journal.
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?immutable=1", uri=True)) as connection:
            return connection.execute(sql).fetchall()


def _make_key(directory: str, name: str) -> tuple[str, str]:
    """The extension is omitted, because Lightroom lists a RAW file and its JPEG as one photo."""
    return casefold_path(directory).rstrip("/").rpartition("/")[2], casefold_path(os.path.splitext(name)[0])


def _is_media_name(name: str) -> bool:
    return bool(detect_format_from_name(name)) or is_video_name(name)
