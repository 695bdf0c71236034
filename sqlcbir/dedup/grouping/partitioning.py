"""Partitions a candidate cluster into groups of copies by leader clustering, with a linear number of comparisons."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, starmap

import numpy as np

from sqlcbir.arrays import Float32Array
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache
from sqlcbir.dedup.grouping.random_projection import PROJECTION_SIZE, RandomProjector
from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.dedup.retention.policy import RetentionPolicy
from sqlcbir.descriptors import fingerprint
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.matching.fingerprint import compare_fingerprints
from sqlcbir.matching.full_frame_match import FullFrameComparison
from sqlcbir.matching.verification import compare_files, compare_full_frames

IdenticalFiles = list[StoredImage]  # Rows with equal content hashes, the preferred keeper first.

_MAX_CANDIDATE_GROUPS = 2
_MIN_REPRESENTATIVE_SIMILARITY = 0.3
# Fingerprint matching is permissive, so an image without a preview must also match this many members of a group.
# Otherwise a gradual change, such as the frames of a video fade, would put dissimilar images in one group.
_SAMPLE_MEMBER_COUNT = 16
_MIN_SEQUENCE_LENGTH = 3
_MIN_GLYPH_CONTRAST = 40  # In 8-bit levels.


@dataclass
class CopyGroup:
    """A group of images that are copies of its representative."""

    members: list[IdenticalFiles]  # The first is the representative, with which the others were compared.
    ambiguous_ids: set[int] = field(default_factory=set)  # Ids of the members that also match another group.


class CopyPartitioner:
    """Groups images into copies and caches each pairwise comparison. `policy` orders equivalent files."""

    def __init__(self, policy: RetentionPolicy, cache: ComparisonCache | None = None) -> None:
        self._policy, self._cache = policy, cache or ComparisonCache()
        self._comparisons: dict[tuple[int, int], FullFrameComparison] = {}

    def group_identical_files(self, images: list[StoredImage]) -> list[IdenticalFiles]:
        """Verify the file of each of `images`, and group them by content hash, each group in retention order."""
        files_by_hash = defaultdict(list)
        for image in images:
            self._verify_file(image)
            files_by_hash[image.hash or image.id].append(image)
        return [sorted(identical_files, key=self._policy.get_sort_key) for identical_files in files_by_hash.values()]

    def partition_copies(self, members: list[IdenticalFiles]) -> list[CopyGroup]:
        """Partition `members` into groups. Each joins a matching group or becomes the representative of a new one.

        Images with a readable file are processed first, in descending order of pixel count.
        """
        members = sorted(
            members,
            key=lambda identical_files: (
                not identical_files[0].file,
                -identical_files[0].pixel_count,
                self._policy.get_sort_key(identical_files[0]),
            ),
        )
        representatives, groups = _RepresentativeIndex(len(members), self._cache), list[CopyGroup]()
        for identical_files in members:
            matching_groups = [
                groups[index]
                for index in representatives.find_nearest(identical_files[0])
                if self._can_join(groups[index], identical_files[0])
            ]
            if not matching_groups:
                representatives.add(identical_files[0])
                groups.append(CopyGroup([identical_files]))
                continue
            selected_group = next(
                (group for group in matching_groups if self._has_same_source(group, identical_files[0])),
                matching_groups[0],
            )
            selected_group.members.append(identical_files)
            # A competing group is the nearest one, or one from whose representative the image may also derive.
            competing_groups = [
                group
                for group in matching_groups
                if group is matching_groups[0] or self._has_same_source(group, identical_files[0])
            ]
            if any(
                group is not selected_group and self._has_different_content(selected_group, group)
                for group in competing_groups
            ):
                selected_group.ambiguous_ids.add(identical_files[0].id)
        return groups

    def compare_pair(self, first: StoredImage, second: StoredImage) -> FullFrameComparison:
        """Return the cached comparison of `first` and `second`, by their files if both are readable."""
        if (first.id, second.id) not in self._comparisons:
            comparison = self._cache.get_or_compute(
                "files",
                first,
                second,
                FullFrameComparison,
                lambda: compare_files(first, second),
                is_valid=lambda cached: 0 <= cached.orientation < len(ORIENTATIONS),
            )
            self._comparisons[first.id, second.id] = comparison or compare_full_frames(first, second)
        return self._comparisons[first.id, second.id]

    def has_frame_sequence(self, group: CopyGroup) -> bool:
        """Return True if `group` has several exposures of a still scene, as a time-lapse does.

        That takes a sibling frame of the representative, or three of another size: two programs' exports of one photo
        differ like two frames.
        """
        representative, *images = (identical_files[0] for identical_files in group.members)
        images_by_size = defaultdict(list)
        for image in images:
            images_by_size[image.width, image.height].append(image)
        return any(self._are_sibling_frames(representative, image) for image in images) or any(
            all(starmap(self._are_sibling_frames, combinations(siblings[:_MIN_SEQUENCE_LENGTH], 2)))
            for siblings in images_by_size.values()
            if len(siblings) >= _MIN_SEQUENCE_LENGTH
        )

    def _are_sibling_frames(self, first: StoredImage, second: StoredImage) -> bool:
        quality = self.compare_pair(first, second).quality
        return quality is not None and quality.are_sibling_frames

    def _verify_file(self, image: StoredImage) -> None:
        """Hash the file of `image`, unless an earlier run did and it has the stat signature of its row."""
        self._cache.get_or_compute("hash", image, image, bool, image.verify_file)

    def _has_same_source(self, group: CopyGroup, image: StoredImage) -> bool:
        """Return True if the pixels show that `image` and the representative of `group` have one source."""
        quality = self.compare_pair(group.members[0][0], image).quality
        return quality is not None and quality.uncertainty_reason is None

    def _has_different_content(self, group: CopyGroup, other: CopyGroup) -> bool:
        """Return True if the representatives of `group` and `other` may differ in text, as two completed forms do.

        That is assumed if their files were not compared. A watermark or a low-contrast change does not count.
        """
        comparison = self.compare_pair(group.members[0][0], other.members[0][0])
        if not comparison.is_file_comparison or comparison.relation == "different_content":
            return True
        peak_contrast = comparison.metrics.peak_ratio * (comparison.metrics.noise_level + 2)
        return comparison.relation == "different_exposure" and peak_contrast > _MIN_GLYPH_CONTRAST

    def _can_join(self, group: CopyGroup, image: StoredImage) -> bool:
        """Return True if `image` is a copy of the representative of `group`, with a score of at least `min_score`."""
        representative = group.members[0][0]
        comparison = self.compare_pair(representative, image)
        if comparison.relation != "copy" or comparison.score < self._policy.options.min_score:
            return False
        if comparison.quality or (representative.load_preview() and image.load_preview()):
            return True
        other_members = group.members[1:]
        sample_members = other_members[:: len(other_members) // _SAMPLE_MEMBER_COUNT + 1] + other_members[-1:]
        return all(
            compare_full_frames(identical_files[0], image).relation == "copy" for identical_files in sample_members
        )


class _RepresentativeIndex:
    """Nearest-neighbor search over the representatives of up to `capacity` groups."""

    def __init__(self, capacity: int, cache: ComparisonCache) -> None:
        self._cache, self._digest = cache, hashlib.sha256()
        self._images: list[StoredImage] = []
        self._fingerprints = np.empty((capacity + 1, fingerprint.FINGERPRINT_SIZE), np.uint8)
        self._projector: RandomProjector | None = None
        # The first `_projected_count` rows are computed. Most clusters have one group and need no projection.
        self._projections, self._squared_norms = (
            np.zeros((capacity, PROJECTION_SIZE), np.float32),
            np.full(capacity, np.inf),
        )
        self._projected_count = 0

    def add(self, image: StoredImage) -> None:
        self._fingerprints[len(self._images)] = image.fingerprint
        self._images.append(image)
        self._digest.update(repr((image.hash, image.file is None)).encode())

    def find_nearest(self, image: StoredImage) -> list[int]:
        """Return the indexes of up to `_MAX_CANDIDATE_GROUPS` representatives similar to `image`, nearest first."""
        count = len(self._images)
        if count < 2:  # No file is decoded.
            return self._rank_representatives(image)
        indexes = self._cache.get_or_compute(
            "nearest",
            image,
            image,
            list[int],
            lambda: self._rank_representatives(image),
            self._digest.digest(),
            lambda cached: all(0 <= index < count for index in cached),
        )
        return indexes or []

    def _rank_representatives(self, image: StoredImage) -> list[int]:
        count = len(self._images)
        self._fingerprints[count] = image.fingerprint
        scores, _ = compare_fingerprints(self._fingerprints, np.full(count, count), np.arange(count))
        similar_indexes = np.flatnonzero(scores >= _MIN_REPRESENTATIVE_SIMILARITY)
        distances = np.zeros(count)
        if len(similar_indexes) > 1 and (projection := self._project_image(image)) is not None:
            for index in range(self._projected_count, count):
                if (stored_projection := self._project_image(self._images[index])) is not None:
                    self._projections[index], self._squared_norms[index] = (
                        stored_projection,
                        stored_projection @ stored_projection,
                    )
            self._projected_count = count
            distances = self._squared_norms[:count] - 2 * (self._projections[:count] @ projection)
        return list(
            similar_indexes[
                np.lexsort((-scores[similar_indexes], distances[similar_indexes]))[:_MAX_CANDIDATE_GROUPS]
            ].tolist()
        )

    def _project_image(self, image: StoredImage) -> Float32Array | None:
        decoded = image.load_high_res(max(image.width or 1, image.height or 1)) or image.load_preview()
        if decoded is None:
            return None
        self._projector = self._projector or RandomProjector(decoded)
        return self._projector.project_image(decoded)
