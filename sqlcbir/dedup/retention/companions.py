"""Finds a file's companions: the files in its directory that share its stem, such as sidecars and Live Photo videos."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from sqlcbir.filesystem.paths import casefold_path
from sqlcbir.imaging.formats import detect_format_from_name, is_still_image
from sqlcbir.metadata.sidecar_index import SidecarIndex

# Sidecars that extend the stem: darktable's versions (IMG_1_01.jpg.xmp), Apple's original adjustments (IMG_O1.aae) and
# the metadata of Sony's clips (C0001M01.XML).
_EXTENDED_STEM = re.compile(r"(.+)_\d\d(\.\w+\.xmp)|(img_)o(\d+\.aae)|(.+\d)m\d\d(\.xml)")


class DirectoryListing:
    """The names of the files in one directory, indexed by every prefix that ends before a dot."""

    def __init__(self, directory: str) -> None:
        """List `directory`. A missing one is empty; any other failure raises `OSError`."""
        try:
            with os.scandir(directory) as entries:
                names = [entry.name for entry in entries if entry.is_symlink() or not entry.is_dir()]
        except FileNotFoundError:
            names = []
        self._names = {casefold_path(name) for name in names}
        self._sidecars = SidecarIndex.from_listing("", names)
        self._stills_by_stem = defaultdict[str, list[str]](list)
        self._others_by_prefix = defaultdict[str, list[str]](list)
        for name in names:
            if is_still_image(name):
                self._stills_by_stem[_get_stem(name)].append(name)
            else:
                for prefix in _iterate_prefixes(casefold_path(name)):
                    self._others_by_prefix[prefix].append(name)

    def __contains__(self, name: str) -> bool:
        return casefold_path(name) in self._names

    def find_companions(self, name: str) -> set[str]:
        """Return the names of the companions of the file `name`, which need not exist."""
        stem = _get_stem(name)
        same_stem = {other for other in self._others_by_prefix.get(stem, ()) if not self._is_claimed(other, stem, name)}
        sidecars = self._sidecars.find_all(name) if self._sidecars else []
        stills = self.find_stills(name) if detect_format_from_name(name) == "RAW" else []
        return same_stem.union(sidecars, stills) - {name}

    def find_stills(self, name: str) -> list[str]:
        """Return the names of the still images that have the stem of `name`."""
        return self._stills_by_stem.get(_get_stem(name), [])

    def find_owners(self, name: str) -> list[str]:
        """Return the names of the images, RAW ones included, that may have the file `name` as a companion."""
        return [
            other
            for stem in _iterate_prefixes(casefold_path(name))
            for other in (*self._stills_by_stem.get(stem, ()), *self._others_by_prefix.get(stem, ()))
            if detect_format_from_name(other) and _get_stem(other) == stem
        ]

    def _is_claimed(self, companion_name: str, stem: str, image_name: str) -> bool:
        """Return True if `companion_name` extends another still's full name, as a.jpg.xmp does beside a.png."""
        return any(
            casefold_path(still) != casefold_path(image_name)
            and casefold_path(companion_name).startswith(f"{casefold_path(still)}.")
            for still in self._stills_by_stem.get(stem, ())
        )


def _get_stem(name: str) -> str:
    return casefold_path(os.path.splitext(name)[0])


def _iterate_prefixes(folded_name: str) -> Iterator[str]:
    """Yield each stem of which `folded_name` is a companion: "a", "a.jpg" and "a.jpg.xmp" for "a.jpg.xmp"."""
    variants = [folded_name]
    if match := _EXTENDED_STEM.fullmatch(folded_name):
        variants.append("".join(match.groups("")))
    for variant in variants:
        yield from (variant[: dot.start()] for dot in re.finditer(r"\.|\Z", variant))
