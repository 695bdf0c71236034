"""Traverses the root paths, and yields each image file once, in sorted order."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from sqlcbir.filesystem.globs import ExclusionMatcher, ExclusionRule, WalkRoute
from sqlcbir.filesystem.ignore_patterns import get_system_file_matcher, is_in_trash
from sqlcbir.filesystem.path_resolution import (
    find_common_ancestor,
    iterate_symlink_chain,
    join_basenames,
    list_path_prefixes,
    map_argument_prefixes,
    resolve_root_paths,
)
from sqlcbir.filesystem.paths import (
    StrPath,
    encode_stored_path,
    escape_file_name,
    expand_user_path,
    get_stored_prefix,
    is_within_directory,
    resolve_parent_links,
)
from sqlcbir.imaging.formats import detect_format_from_name, is_format_supported, is_video_name
from sqlcbir.metadata.sidecar_index import SidecarIndex

# An image file's absolute path, its stored path, whether it is a symbolic link, and its directory's sidecars.
WalkEntry = tuple[str, str, bool, SidecarIndex | None]
WalkErrorHandler = Callable[[str, OSError], None]


def build_exclusion_matcher(
    globs: list[str], paths: Sequence[StrPath], stored_rules: Mapping[str, Sequence[ExclusionRule]]
) -> ExclusionMatcher:
    """Return the matcher for `globs` and `stored_rules`.

    A glob such as "Trip [2019]" is literal if that name exists below `paths`, so a preliminary walk searches for it.
    """
    literal_matcher = ExclusionMatcher(
        bracketed_globs := {glob for glob in globs if "[" in glob}, literal_globs=bracketed_globs
    )
    if literal_matcher:
        walk = DirectoryWalk(paths, os.curdir, literal_matcher)
        for root in walk.roots:  # The walk updates `unmatched_globs`. `any` stops it when that is empty.
            any(not literal_matcher.unmatched_globs for _ in walk.iterate_images(root, lambda directory, error: None))
    return ExclusionMatcher(
        globs, literal_globs=bracketed_globs - literal_matcher.unmatched_globs, stored_rules=stored_rules
    )


@dataclass
class SkipCounts:
    """The number of files that a walk skipped, by reason. A skipped directory counts as one."""

    excluded: int = 0
    litter: int = 0  # System files, which `ignore_patterns.py` lists.
    unsupported: Counter[str] = field(default_factory=Counter)  # Images without a decoder, by format.
    not_photos: Counter[str] = field(default_factory=Counter)  # By extension.


class WalkScope(NamedTuple):
    """The root below which a walk reaches a path, and the reason that it skips the path, if it does."""

    root: str
    skip_reason: Literal["excluded", "litter"] | None


class _TraversalFrame(NamedTuple):
    """A partly traversed directory. Both prefixes end in a separator; `path_prefix` is that of the stored paths."""

    absolute_prefix: str
    path_prefix: str
    routes: list[WalkRoute]  # From the roots, for matching exclusions.
    names: Iterator[str]  # Directory names end in "/", so that complete paths are yielded in sorted order.
    link_names: set[str]
    is_ignored: Callable[[str], object]
    sidecars: SidecarIndex | None


class DirectoryWalk:
    """A depth-first traversal of `paths` that counts the skipped files in `skip_counts`.

    `roots` starts as the resolved `paths`. A symbolic link to a directory outside them appends its target as a root. A
    link to a file that the walk also visits directly is skipped, unless `is_stored_symlink(stored_path)` is true.
    `on_symlink` receives the stored path of every link to a file, whether or not it is skipped. A directory is
    entered only if each of `directory_filters` accepts its absolute path.
    """

    def __init__(
        self,
        paths: Sequence[StrPath],
        base_directory: str,
        exclusions: ExclusionMatcher | None = None,
        is_stored_symlink: Callable[[str], bool] = lambda stored_path: False,
        on_symlink: Callable[[str], None] = lambda stored_path: None,
    ) -> None:
        self.roots = resolve_root_paths(paths) if paths else []
        self.explicit_roots = frozenset(self.roots)
        self.excluded_link_targets: set[str] = set()  # Excluded files and directories that are below no root.
        self.rejected_roots: list[str] = []  # The files in `paths` whose type is not decoded.
        self._routes = {root: [WalkRoute(root)] for root in self.roots}
        self._base_directory = base_directory
        self.skip_counts = SkipCounts()
        self.accepts_videos = False  # If true, videos are yielded as images are.
        self.directory_filters: list[Callable[[str], bool]] = []
        self.exclusions = exclusions or ExclusionMatcher()
        self._is_stored_symlink = is_stored_symlink
        self._on_symlink = on_symlink
        self._formats_by_suffix: dict[str, str | None] = {}
        self._root_file_frame: _TraversalFrame | None = None  # The directory of the last root that is a file.
        self._excluded_roots: set[str] = set()
        self.exclusion_scopes: set[str] = set()  # The directories from which this ingest's globs match a root.
        for root, prefixes in map_argument_prefixes(paths).items() if self.exclusions else ():
            if not prefixes:
                continue
            start_route = WalkRoute(os.path.dirname(prefixes[0]))
            self._routes[root].append(start_route.append(join_basenames("", prefixes) + "/"))
            is_excluded = self._is_any_prefix_excluded(prefixes, [start_route], os.path.isdir(root))
            if is_excluded or (
                any(map(os.path.islink, prefixes)) and self.is_link_target_excluded(prefixes[-1], prefixes[0])
            ):
                self._excluded_roots.add(root)
                self.exclusion_scopes.update(self._find_exclusion_scope(prefixes, os.path.isdir(root)))
        self._exclude_roots_by_stored_rules(paths if self.exclusions.stored_rules else ())

    def iterate_images(self, root: str, on_error: WalkErrorHandler) -> Iterator[WalkEntry]:
        """Yield the image files at or below `root`. `on_error` gets the stored path of each unreadable directory."""
        if is_in_trash(root):
            self.skip_counts.litter += 1
            return
        if os.path.islink(root):
            self._on_symlink(encode_stored_path(root, os.path.realpath(self._base_directory)))
        if root in self._excluded_roots or (root not in self.explicit_roots and root in self.excluded_link_targets):
            self._excluded_roots.add(root)
            self.skip_counts.excluded += 1
            return
        if not os.path.isdir(root):
            yield from self._visit_root_file(root)
            return
        if not self._accepts_directory(root):
            return
        stack = [self._open_frame(root, get_stored_prefix(root, self._base_directory), self._routes[root], on_error)]
        while stack:
            absolute_prefix, path_prefix, routes, names, link_names, _, sidecars = frame = stack[-1]
            for name in names:
                if name[-1] != "/":
                    if name in link_names:
                        self._on_symlink(path_prefix + escape_file_name(name))
                    if self._should_skip(frame, name, False) or not self.accepts_file_type(name):
                        continue
                    path, stored_path, is_link = (
                        absolute_prefix + name,
                        path_prefix + escape_file_name(name),
                        name in link_names,
                    )
                    if path not in self._routes and (not is_link or self._accepts_file_link(path, stored_path, root)):
                        yield path, stored_path, is_link, sidecars
                elif not self._should_skip(frame, name := name[:-1], True):
                    path, child_routes = absolute_prefix + name, [route.append(f"{name}/") for route in routes]
                    if name in link_names:
                        self._follow_directory_link(path, child_routes, root)
                    elif path not in self._routes and self._accepts_directory(path):
                        # Above the database's directory, descending may shorten the stored path.
                        is_above_base = path_prefix.endswith("../")
                        prefix = (
                            get_stored_prefix(path, self._base_directory)
                            if is_above_base
                            else f"{path_prefix}{escape_file_name(name)}/"
                        )
                        stack.append(self._open_frame(path, prefix, child_routes, on_error))
                        break
            else:
                stack.pop()

    def get_scope(self, path: str, is_directory: bool = False) -> WalkScope | None:
        """Return the scope of the absolute `path`, or None if it is below no root. Symbolic links are not followed."""
        root = path
        while root not in self._routes:
            if root in self.excluded_link_targets:
                return WalkScope(root, "excluded")
            root, name = os.path.split(root)
            if not name:
                return None
        prefixes = list_path_prefixes(root, path)
        if root in self._excluded_roots or self._is_any_prefix_excluded(prefixes, self._routes[root], is_directory):
            return WalkScope(root, "excluded")
        is_ignored = any(
            get_system_file_matcher(os.path.dirname(prefix))(os.path.basename(prefix)) for prefix in prefixes
        )
        return WalkScope(root, "litter" if is_ignored or is_in_trash(root) else None)

    def is_root(self, path: str) -> bool:
        """Return True if the absolute `path` is in `roots`."""
        return path in self._routes

    def includes_path(self, path: str) -> bool:
        """Return True if the absolute `path` is below a root and is not skipped."""
        scope = self.get_scope(path)
        return scope is not None and scope.skip_reason is None

    def accepts_file_type(self, name: str) -> bool:
        """Return True if the file `name` should be decoded, judging by its extension. Otherwise count it as skipped."""
        suffix = name[name.rfind(".") :] if "." in name else ""
        if suffix not in self._formats_by_suffix:
            self._formats_by_suffix[suffix] = detect_format_from_name(f"name{suffix}")
        image_format = self._formats_by_suffix[suffix]
        if image_format is None:
            if self.accepts_videos and is_video_name(suffix):
                return True
            self.skip_counts.not_photos[escape_file_name(suffix.lower()) or "no extension"] += 1
        elif image_format == "HEIC" or is_format_supported(image_format):  # Many ".heic" files contain a JPEG.
            return True
        else:
            self.skip_counts.unsupported[image_format] += 1
        return False

    def is_link_target_excluded(self, link_path: str, root: str) -> bool:
        """Return True if the symlink chain of `link_path`, which is below `root`, includes an excluded path."""
        is_directory = os.path.isdir(link_path)

        def is_excluded(chain_path: str) -> bool:
            if scope := self.get_scope(chain_path, is_directory):
                return scope.skip_reason == "excluded"
            # Ignore the ancestors shared with `root`: on macOS, all of /tmp is below /private.
            return self._is_any_prefix_excluded(
                list_path_prefixes(find_common_ancestor(root, chain_path), chain_path),
                [WalkRoute(os.path.dirname(link_path))],
                is_directory,
            )

        if not any(map(is_excluded, iterate_symlink_chain(link_path))):
            return False
        self._exclude_target(link_path)
        return True

    def _accepts_directory(self, directory: str) -> bool:
        return all(accepts(directory) for accepts in self.directory_filters)

    def _find_exclusion_scope(self, prefixes: list[str], is_directory: bool) -> Iterator[str]:
        """Yield the deepest directory, if any, from which a glob of this ingest matches one of `prefixes`."""
        for start in reversed(range(len(prefixes))):
            directory = os.path.dirname(prefixes[start])
            for end in range(start + 1, len(prefixes) + 1):
                route = WalkRoute(directory, join_basenames("/", prefixes[start:end]))
                if self.exclusions.matches_current_rules(
                    [route], prefixes[end - 1], is_directory or end < len(prefixes)
                ):
                    yield os.path.realpath(directory)
                    return

    def _exclude_roots_by_stored_rules(self, paths: Sequence[StrPath]) -> None:
        """Exclude each root if it or an ancestor matches a stored rule, before or after resolving symbolic links."""

        @cache
        def is_excluded(prefix: str) -> bool:
            return self.exclusions.matches_stored_rules([], resolve_parent_links(prefix), os.path.isdir(prefix))

        for path in paths:
            (root,) = resolve_root_paths([path])
            argument_path = os.path.abspath(expand_user_path(path))
            if any(map(is_excluded, list_path_prefixes("", argument_path) + list_path_prefixes("", root))):
                self._excluded_roots.add(root)

    def _exclude_target(self, link_path: str) -> None:
        target = os.path.realpath(link_path)
        scope = self.get_scope(target)
        if (scope is None or scope.root not in self.explicit_roots) and not is_within_directory(link_path, target):
            self.excluded_link_targets.add(target)

    def _visit_root_file(self, path: str) -> Iterator[WalkEntry]:
        parent, name = os.path.split(path)
        # A shell glob may expand to thousands of files in one directory, so its listing is cached for the sidecars.
        if self._root_file_frame is None or self._root_file_frame.absolute_prefix != os.path.join(parent, ""):
            self._root_file_frame = self._open_frame(
                parent, get_stored_prefix(parent, self._base_directory), [WalkRoute(parent)], lambda *_: None
            )
        frame, is_link = self._root_file_frame, os.path.islink(path)
        if self._should_skip(frame, name, False):
            return
        if not self.accepts_file_type(name):
            self.rejected_roots.append(path)
        elif not is_link or self._accepts_file_link(path, frame.path_prefix + escape_file_name(name), parent):
            yield path, frame.path_prefix + escape_file_name(name), is_link, frame.sidecars

    def _open_frame(
        self, directory: str, path_prefix: str, routes: list[WalkRoute], on_error: WalkErrorHandler
    ) -> _TraversalFrame:
        names, link_names = [], set()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_symlink() or entry.is_junction():
                        link_names.add(entry.name)
                        is_directory = os.path.isdir(entry)  # Unlike `is_dir`, this does not raise for a symlink loop.
                    else:
                        is_directory = entry.is_dir()
                    names.append(entry.name + "/" if is_directory else entry.name)
        except OSError as error:
            on_error(path_prefix.removesuffix("/") or ".", error)
        names.sort()
        absolute_prefix = os.path.join(directory, "")
        return _TraversalFrame(
            absolute_prefix,
            path_prefix,
            routes,
            iter(names),
            link_names,
            get_system_file_matcher(directory),
            SidecarIndex.from_listing(absolute_prefix, names),
        )

    def _accepts_file_link(self, link_path: str, stored_path: str, root: str) -> bool:
        """Return True if the file symlink `link_path` gets a row under its own path. Count it if it is excluded."""
        if self.exclusions and self.is_link_target_excluded(link_path, root):
            self.skip_counts.excluded += 1
            return False
        target = os.path.realpath(link_path)
        if is_in_trash(target):
            self.skip_counts.litter += 1
            return False
        is_accepted_type = detect_format_from_name(target) or (self.accepts_videos and is_video_name(target))
        scope = self.get_scope(target) if is_accepted_type and os.path.exists(target) else None
        is_target_visited = (
            scope is not None
            and scope.skip_reason is None
            and (scope.root in self.explicit_roots or scope.root == root)
        )
        return not is_target_visited or self._is_stored_symlink(stored_path)

    def _follow_directory_link(self, link_path: str, routes: list[WalkRoute], root: str) -> None:
        """Add the target of `link_path` as a root, unless it is excluded or is already traversed."""
        target = os.path.realpath(link_path)
        if is_within_directory(root, target):  # The link forms a cycle.
            return
        if self.exclusions and self.is_link_target_excluded(link_path, root):
            self.skip_counts.excluded += 1
        elif target in self._routes:
            self._routes[target] += routes
        elif (scope := self.get_scope(target, True)) is None or scope.skip_reason:
            self.roots.append(target)
            path = join_basenames("/", list_path_prefixes(find_common_ancestor(root, target), target)) + "/"
            self._routes[target] = [*routes, WalkRoute(os.path.dirname(link_path), path)]

    def _should_skip(self, frame: _TraversalFrame, name: str, is_directory: bool) -> bool:
        """Return True if `name` in `frame` is a system file or is excluded, and count it."""
        exclusions = self.exclusions
        if frame.is_ignored(name):
            self.skip_counts.litter += 1
        elif exclusions and exclusions.is_excluded(
            [route.append(name) for route in frame.routes], frame.absolute_prefix + name, is_directory
        ):
            self.skip_counts.excluded += 1
            if name in frame.link_names:
                self._exclude_target(frame.absolute_prefix + name)
        else:
            return False
        return True

    def _is_any_prefix_excluded(self, prefixes: list[str], routes: list[WalkRoute], ends_in_directory: bool) -> bool:
        return bool(self.exclusions) and any(
            self.exclusions.is_excluded(
                [route.append(join_basenames("", prefixes[:depth])) for route in routes],
                prefix,
                ends_in_directory or depth < len(prefixes),
            )
            for depth, prefix in enumerate(prefixes, start=1)
        )
