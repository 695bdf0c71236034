"""Matches the sidecars in a directory to its images: XMP from photo editors, and JSON from Google Takeout."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from sqlcbir.metadata.sidecars import read_takeout_title, read_xmp_target_extension

# Takeout truncates a sidecar's name to 46 characters and an image's to 51, and then numbers the duplicates.
_TAKEOUT_MAX_STEM_LENGTH = 46
_TAKEOUT_MAX_IMAGE_NAME_LENGTH = 51
_TAKEOUT_SUFFIX = ".supplemental-metadata"
_COUNTER = re.compile(r"\(\d+\)\Z")
# An edited copy has no sidecar of its own. Its name ends in a hyphen and one of these, in the account's language.
_EDIT_SUFFIXES = frozenset(
    {"edited", "effects", "smile", "mix", "bearbeitet", "bewerkt", "editado", "editat", "edytowane", "ha editado"}
    | {"modificato", "modifié", "muokattu", "redigerad", "redigeret", "redigert", "編集済み"}
)
_TRUNCATED_EDIT_SUFFIXES = frozenset(suffix[:end] for suffix in _EDIT_SUFFIXES for end in range(len(suffix) + 1))
_SIDECAR_SUFFIXES = ".json", ".xmp"


class _TakeoutName(NamedTuple):
    """One interpretation of an image's file name: the name of the upload, and a counter such as "(1)" or ""."""

    upload_name: str
    counter: str


class SidecarIndex:
    """A case-insensitive index of the sidecars among the file `names` in `directory`, which ends in a separator."""

    def __init__(self, directory: str, names: list[str]) -> None:
        self.directory = directory
        self._all_names = names
        self._sidecars: dict[str, tuple[str, ...]] = {}
        self._truncated_groups = defaultdict[str, list[str]](list)
        self._titles: dict[str, str | None] = {}
        for name in names:
            if (key := name.lower()).endswith(_SIDECAR_SUFFIXES):
                key = _normalize(key)
                self._sidecars[key] = (*self._sidecars[key], name) if key in self._sidecars else (name,)
                if len(key) >= _TAKEOUT_MAX_STEM_LENGTH + len(".json") and key.endswith(".json"):
                    remainder = key[_TAKEOUT_MAX_STEM_LENGTH : -len(".json")]
                    if not remainder or _COUNTER.match(remainder):
                        self._truncated_groups[key[:_TAKEOUT_MAX_STEM_LENGTH]].append(name)

    @classmethod
    def from_listing(cls, directory: str, names: list[str]) -> SidecarIndex | None:
        """Return the index of the sidecars among the file `names`, or None if no name contains ".json" or ".xmp"."""
        # Fast path: most directories have no sidecars, and one substring search over all names shows that.
        joined_names = "\n".join(names).lower()
        return cls(directory, names) if ".json" in joined_names or ".xmp" in joined_names else None

    def find_all(self, image_name: str) -> list[str]:
        """Return the paths of all sidecars that may belong to `image_name`, XMP first. No file is read."""
        key = _normalize(image_name.lower())
        sidecars, stem = self._sidecars, key.rpartition(".")[0]
        names = sidecars.get(f"{key}.xmp", ()) + sidecars.get(f"{stem}.xmp", ())
        # Fast path, since a rescan calls this for every image.
        has_suffix = "(" in stem or ("-" in stem and stem.rpartition("-")[2] in _TRUNCATED_EDIT_SUFFIXES)
        for upload_name, counter in _parse_takeout_names(key) if has_suffix else ((key, ""),):
            names += self._find_untruncated_json(upload_name, counter)
            if len(upload_name) >= _TAKEOUT_MAX_STEM_LENGTH:
                names += tuple(self._truncated_groups.get(upload_name[:_TAKEOUT_MAX_STEM_LENGTH], ()))
        return [self.directory + name for name in (dict.fromkeys(names) if len(names) > 1 else names)]

    def find_owned(self, image_name: str, is_still_image: Callable[[str], bool]) -> tuple[str, ...]:
        """Return the paths of the sidecars that are known to belong to `image_name`, in order of precedence.

        Sidecars with ambiguous names are read. `is_still_image` tests for the name of an image other than RAW.
        """
        image_name = _normalize(image_name)
        names = [*self._find_owned_xmp(image_name, is_still_image)]
        names += next(filter(None, map(self._find_owned_json, _parse_takeout_names(image_name))), [])
        return tuple(self.directory + name for name in names)

    @cached_property
    def _file_names(self) -> set[str]:
        """The normalized names of the files other than sidecars."""
        return {name for name in map(_normalize, self._all_names) if name.lower() not in self._sidecars}

    @cached_property
    def _file_names_by_stem(self) -> dict[str, list[str]]:
        names_by_stem = defaultdict[str, list[str]](list)
        for name in self._file_names:
            names_by_stem[name.rpartition(".")[0].lower()].append(name)
        return names_by_stem

    @cached_property
    def _upload_names_by_prefix(self) -> dict[str, set[str]]:
        names_by_prefix = defaultdict[str, set[str]](set)
        for name in self._file_names:
            upload_name = _parse_takeout_names(name)[-1].upload_name
            names_by_prefix[upload_name[:_TAKEOUT_MAX_STEM_LENGTH].lower()].add(upload_name)
        return names_by_prefix

    def _is_named_for_other_file(self, sidecar_name: str, image_name: str) -> bool:
        """Return True if `sidecar_name` starts with the name of a file that differs from `image_name` only in case."""
        prefix = _normalize(sidecar_name)[: len(image_name)]
        return prefix != image_name and prefix in self._file_names

    def _find_owned_xmp(self, image_name: str, is_still_image: Callable[[str], bool]) -> Iterator[str]:
        for name in self._sidecars.get(f"{image_name.lower()}.xmp", ()):
            if not self._is_named_for_other_file(name, image_name):
                yield name
        stem, _, extension = image_name.rpartition(".")
        if stem in self._file_names:  # a.jpg.xmp belongs to a.jpg, not to a.jpg.png.
            return
        for name in self._sidecars.get(f"{stem.lower()}.xmp", ()):
            owners = self._file_names_by_stem[stem.lower()]
            owners = [owner for owner in owners if owner.startswith(_normalize(name)[: len(stem)])] or owners
            # A RAW file shares its sidecar with the camera's JPEG, but a.jpg and a.png may be unrelated.
            is_ambiguous = is_still_image(image_name) and sum(map(is_still_image, owners)) > 1
            if image_name in owners and (
                not is_ambiguous or read_xmp_target_extension(self.directory + name) == extension.lower()
            ):
                yield name

    def _find_untruncated_json(self, key: str, counter: str) -> tuple[str, ...]:
        """Return the names of the Takeout sidecars that contain all of `key`, a lowercase upload name."""
        sidecars, long_stem = self._sidecars, key + _TAKEOUT_SUFFIX
        names = sidecars.get(f"{long_stem}{counter}.json", ())
        if len(key) < _TAKEOUT_MAX_STEM_LENGTH < len(long_stem):
            names += sidecars.get(f"{long_stem[:_TAKEOUT_MAX_STEM_LENGTH]}{counter}.json", ())
        return names if len(key) == _TAKEOUT_MAX_STEM_LENGTH else names + sidecars.get(f"{key}{counter}.json", ())

    def _find_owned_json(self, takeout_name: _TakeoutName) -> list[str]:
        upload_name, counter = takeout_name
        names = self._find_untruncated_json(upload_name.lower(), counter)
        if names or len(upload_name) < _TAKEOUT_MAX_STEM_LENGTH:
            return [name for name in names if not self._is_named_for_other_file(name, upload_name)]
        group = self._truncated_groups.get(upload_name[:_TAKEOUT_MAX_STEM_LENGTH].lower(), [])
        matches = [name for name in group if self._matches_title(name, upload_name)]
        # Sidecars and images are numbered separately, so the counters agree only if all have one upload name.
        if len(matches) == len(group):
            matches = [name for name in matches if _normalize(name)[_TAKEOUT_MAX_STEM_LENGTH:-5] == counter]
        elif counter or self._has_numbered_duplicate(upload_name):
            return []
        return matches if len(matches) == 1 else []

    def _has_numbered_duplicate(self, upload_name: str) -> bool:
        return "(1)".join(os.path.splitext(upload_name)) in self._file_names

    def _matches_title(self, sidecar_name: str, upload_name: str) -> bool:
        """Return True if the `title` of the truncated `sidecar_name` is `upload_name`, which may also be truncated."""
        if sidecar_name not in self._titles:
            self._titles[sidecar_name] = read_takeout_title(self.directory + sidecar_name)
        if not (title := _normalize(self._titles[sidecar_name] or "")):
            return self._upload_names_by_prefix[upload_name[:_TAKEOUT_MAX_STEM_LENGTH].lower()] == {upload_name}
        if title in self._file_names:
            return title == upload_name
        # Takeout replaces some characters in file names, so only the part that `sidecar_name` lacks is compared.
        title_stem, _, title_extension = title.lower().rpartition(".")
        stem, _, extension = upload_name.lower().rpartition(".")
        if len(upload_name) == _TAKEOUT_MAX_IMAGE_NAME_LENGTH or len(stem) == _TAKEOUT_MAX_STEM_LENGTH + 1:
            title_stem = title_stem[: len(stem)]
        tail = slice(_TAKEOUT_MAX_STEM_LENGTH, None)
        return (title_stem[tail], title_extension) == (stem[tail], extension)


def is_sidecar_name(name: str) -> bool:
    """Return True if `name` has the suffix of an XMP or a Takeout sidecar."""
    return name.lower().endswith(_SIDECAR_SUFFIXES)


def _normalize(name: str) -> str:
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _parse_takeout_names(image_name: str) -> list[_TakeoutName]:
    """Return the interpretations of `image_name`: literal, without its counter, and without its edit suffix."""
    names = [_TakeoutName(image_name, "")]
    stem, dot, extension = image_name.rpartition(".")
    counter = ""
    if stem.endswith(")") and (match := _COUNTER.search(stem)):
        stem, counter = stem[: match.start()], match[0]
        names.append(_TakeoutName(stem + dot + extension, counter))
    original_stem, _, suffix = stem.rpartition("-")
    is_at_limit = len(stem + dot + extension) == _TAKEOUT_MAX_IMAGE_NAME_LENGTH
    if original_stem and suffix.lower() in (_TRUNCATED_EDIT_SUFFIXES if is_at_limit else _EDIT_SUFFIXES):
        names.append(_TakeoutName(original_stem + dot + extension, counter))
        if not counter and (match := _COUNTER.search(original_stem)):  # a(1)-edited.jpg
            names.append(_TakeoutName(original_stem[: match.start()] + dot + extension, match[0]))
    return names
