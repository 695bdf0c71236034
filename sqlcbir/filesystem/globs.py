"""Parses and matches the globs of `--exclude` and `--prefer`. In both, `*` also matches a slash."""

import fnmatch
import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, lru_cache
from itertools import takewhile
from typing import NamedTuple

from sqlcbir.filesystem.paths import casefold_path, iterate_ancestors, normalize_path, parse_paths, to_absolute_path

# The default file systems of these platforms are case-insensitive.
_REGEX_FLAGS = re.IGNORECASE if sys.platform in ("darwin", "win32") else re.NOFLAG
_CACHED_DIRECTORY_COUNT = 4096


def parse_globs(globs: object, purpose: str = "to exclude") -> list[str]:
    """Return `globs`, a glob or an iterable of globs, as a list. `purpose` names the option in an error message."""
    return parse_paths(
        globs if isinstance(globs, Iterable) and not isinstance(globs, str | bytes) else [globs],
        f"a name or a glob such as '*.png' {purpose}",
    )


class ExclusionRule(NamedTuple):
    """One glob of `--exclude`, in a form that does not depend on the working directory."""

    glob: str  # As the user entered it.
    is_literal: bool  # Brackets in `glob` match only themselves.
    # The glob as a path: (absolute path of the components before the first wildcard, remaining pattern).
    anchors: tuple[tuple[str, str], ...]


class WalkRoute(NamedTuple):
    """The path by which a walk reaches a file. Symbolic links in `path` are not resolved."""

    origin: str  # The absolute path of the directory at which the route starts.
    path: str = "/"  # Relative to `origin`, such as "/2024/a.jpg".

    def append(self, suffix: str) -> WalkRoute:
        """Return this route with `suffix` appended to its path."""
        return WalkRoute(self.origin, self.path + suffix)


def resolve_glob(pattern: str, is_literal: bool) -> ExclusionRule:
    """Return the rule for the glob `pattern`, with its leading components resolved against the working directory."""
    anchors = []
    for prefix, suffix in _split_glob(pattern, is_literal):
        if prefix:
            anchors.append((os.path.realpath("/".join(prefix) or "/"), "/".join(["", *suffix])))
    return ExclusionRule(pattern, is_literal, tuple(dict.fromkeys(anchors)))


class ExclusionMatcher:
    """Matches paths against the `globs` of this ingest and the `stored_rules` of earlier ingests.

    A glob matches the end of a path below a root directory, or a path relative to the working directory. Brackets match
    literally, and also denote a character class unless the glob is in `literal_globs`. `stored_rules` is keyed by
    absolute directory, and each rule applies only below its directory.
    """

    def __init__(
        self,
        globs: Iterable[str] = (),
        literal_globs: Set[str] = frozenset(),
        stored_rules: Mapping[str, Sequence[ExclusionRule]] | None = None,
    ) -> None:
        self.rules = [resolve_glob(pattern, pattern in literal_globs) for pattern in globs]
        self.unmatched_globs = {rule.glob for rule in self.rules}
        self.matched_stored_globs: set[tuple[str, str]] = set()  # (directory, glob)
        self.stored_rules = stored_rules or {}
        self._compile_rule = cache(_compile_rule)
        self._find_scopes = lru_cache(_CACHED_DIRECTORY_COUNT)(self._list_scopes)

    def __bool__(self) -> bool:
        return bool(self.rules or self.stored_rules)

    def is_excluded(self, routes: Sequence[WalkRoute], real_path: str, is_directory: bool) -> bool:
        """Return True if any rule excludes the file at `real_path`, which is reached by `routes`."""
        return self.matches_current_rules(routes, real_path, is_directory) | self.matches_stored_rules(
            routes, real_path, is_directory
        )

    def matches_current_rules(self, routes: Sequence[WalkRoute], real_path: str, is_directory: bool) -> bool:
        """Return True if a glob of this ingest matches, and remove the matching globs from `unmatched_globs`."""
        globs = self._select_globs(self.rules, [route.path for route in routes], real_path, is_directory)
        self.unmatched_globs.difference_update(globs)
        return bool(globs)

    def matches_stored_rules(self, routes: Sequence[WalkRoute], real_path: str, is_directory: bool) -> bool:
        """Return True if a stored rule matches, and add the matching rules to `matched_stored_globs`."""
        if not self.stored_rules:
            return False
        matches = {
            (directory, pattern)
            for path in {real_path, *(origin.rstrip(os.sep) + path.replace("/", os.sep) for origin, path in routes)}
            for directory in self._find_scopes(path[: path.rfind(os.sep) + 1])
            for pattern in self._select_globs(
                self.stored_rules[directory], [path[len(directory.rstrip(os.sep)) :]], real_path, is_directory
            )
        }
        self.matched_stored_globs |= matches
        return bool(matches)

    def _list_scopes(self, directory: str) -> list[str]:
        """Return the paths among `directory`, which ends in a separator, and its ancestors that have stored rules."""
        return [scope for scope in iterate_ancestors(os.path.dirname(directory)) if scope in self.stored_rules]

    def _select_globs(
        self, rules: Sequence[ExclusionRule], paths: list[str], real_path: str, is_directory: bool
    ) -> list[str]:
        """Return the globs of the `rules` that match the end of one of `paths`, or all of `real_path`."""
        if not rules:
            return []
        suffixes = ("", "/") if is_directory else ("",)
        relative_paths = [normalize_path(path) + suffix for path in paths for suffix in suffixes]
        real_paths = [normalize_path(real_path) + suffix for suffix in suffixes]
        return [
            rule.glob
            for rule, (tail_regex, anchored_regex) in zip(rules, map(self._compile_rule, rules), strict=True)
            if any(map(tail_regex.match, relative_paths)) or any(map(anchored_regex.match, real_paths))
        ]


class PreferenceGlob:
    """One `--prefer` glob. It matches a suffix of a path or of an ancestor directory, case-insensitively."""

    def __init__(self, pattern: str, base_directory: str) -> None:
        def compile_subtree(directory_glob: str) -> re.Pattern[str]:
            variants = _list_bracket_variants(directory_glob, False)
            return _compile_union([variant + suffix for variant in variants for suffix in ("", "/*")], casefold_path)

        self._base_directory = base_directory
        pattern = os.path.expanduser(pattern)
        self._tail_regex = compile_subtree("*/" + normalize_path(pattern).removeprefix("./").rstrip("/"))
        self._anchored_regex = compile_subtree(os.path.realpath(pattern))

    def matches(self, stored_path: str) -> bool:
        """Return True if the glob matches `stored_path` or its absolute form."""
        return bool(
            self._tail_regex.match(casefold_path(f"/{stored_path}"))
            or self._anchored_regex.match(casefold_path(to_absolute_path(stored_path, self._base_directory)))
        )


def _split_glob(pattern: str, is_literal: bool) -> Iterator[tuple[list[str], list[str]]]:
    """Yield (components before the first wildcard, remaining patterns) for each interpretation of brackets."""
    parts = os.path.expanduser(pattern).replace(os.sep, "/").split("/")
    for wildcards in ["*?"] if is_literal else ["*?", "*?["]:
        prefix = list(takewhile(set(wildcards).isdisjoint, parts))
        yield prefix, [part if "[" in wildcards else part.replace("[", "[[]") for part in parts[len(prefix) :]]


def _list_bracket_variants(pattern: str, is_literal: bool) -> list[str]:
    """Return `pattern` with literal brackets, for "Trip [2019]", and unless `is_literal` with character classes."""
    return ["/".join([*map(glob.escape, prefix), *suffix]) for prefix, suffix in _split_glob(pattern, is_literal)]


def _compile_rule(rule: ExclusionRule) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the regex for the end of a route, and the regex for a complete real path."""
    tail_globs = [
        "*/" + re.sub(r"^(\*+/|\./|/)+", "", variant) for variant in _list_bracket_variants(rule.glob, rule.is_literal)
    ]
    return _compile_union(tail_globs), _compile_union([glob.escape(path) + suffix for path, suffix in rule.anchors])


def _compile_union(globs: list[str], normalize: Callable[[str], str] = normalize_path) -> re.Pattern[str]:
    """Return a regex that matches any of `globs`, in paths to which `normalize` has been applied."""
    return re.compile("|".join(fnmatch.translate(normalize(pattern)) for pattern in globs) or "(?!)", _REGEX_FLAGS)
