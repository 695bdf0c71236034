"""Selects the keeper of a set of copies, and decides for every other file whether it is spare."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial

from sqlcbir.dedup.grouping.partitioning import CopyGroup, CopyPartitioner, IdenticalFiles
from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.dedup.retention.directory_roles import count_backup_directories
from sqlcbir.dedup.retention.policy import RetentionPolicy
from sqlcbir.matching.image_handles import ImageHandle
from sqlcbir.matching.match_kind import MatchKind
from sqlcbir.matching.quality.results import QualityComparison
from sqlcbir.matching.verification import compare_files
from sqlcbir.store.trash import KeeperSelection


@dataclass
class RetentionDecision:
    """The decision on `image` beside `reference`. A group's keeper is its own reference, and has no kind or score."""

    image: StoredImage
    reference: StoredImage
    reason: str
    kind: MatchKind | None = None
    score: float | None = None
    orientation: int = 0
    spare: bool = False
    freed: int = 0
    is_keeper: bool = False
    selection: KeeperSelection | None = None

    def retain(self, reason: str) -> None:
        """Mark a spare file as kept for `reason`."""
        if self.spare:
            self.spare, self.freed, self.reason = False, 0, f"Kept: {reason}."

    def retain_if_modified(self) -> None:
        """Mark the file as kept if it or its reference has changed since they were compared."""
        if self.spare and not (self.image.is_file_unmodified() and self.reference.is_file_unmodified()):
            self.retain("its file or the keeper's has changed since they were compared")


def decide_retention(
    copies: CopyGroup, partitioner: CopyPartitioner, policy: RetentionPolicy
) -> list[RetentionDecision]:
    """Return one decision for each image in `copies`, the keeper's first."""
    keeper_files = _select_keeper(copies.members, partitioner, policy)
    keeper = keeper_files[0]
    decisions = [_decide_identical(image, keeper, policy) for image in keeper_files[1:]]
    _retry_per_file_system(decisions, policy)
    advantages, has_frame_sequence = [], cache(partial(partitioner.has_frame_sequence, copies))
    for files in copies.members:
        if files is keeper_files:
            continue
        comparison = partitioner.compare_pair(keeper, files[0])
        content_reason = _find_content_keep_reason(comparison.quality)
        if not copies.ambiguous_ids.isdisjoint([files[0].id, keeper.id]):
            content_reason = content_reason or "it or the keeper also matches an image with different content"
        is_unproven = not (content_reason or (comparison.quality and comparison.quality.is_same_exposure))
        if is_unproven and has_frame_sequence():
            content_reason = "it may be another frame of the sequence that this group holds"
        advantage = (
            comparison.quality.first_advantages[0].description
            if comparison.quality and comparison.quality.is_first_better
            else None
        )
        advantages += [advantage] if advantage else []
        new_decisions = [
            _decide(image, keeper, policy, content_reason, f"the keeper {advantage or 'has at least the same quality'}")
            for image in files
        ]
        for decision in new_decisions:
            decision.kind, decision.score, decision.orientation = "copy", comparison.score, comparison.orientation
        _retry_per_file_system(new_decisions, policy)
        decisions += new_decisions
    for decision in decisions:
        if not policy.options.passes_where(decision.image.id):
            decision.retain("it does not pass the filter")
    _count_freed_bytes([decision for decision in decisions if decision.spare])
    reason = _explain_keeper(keeper, [decision.image for decision in decisions], advantages, policy)
    return [RetentionDecision(keeper, keeper, reason, is_keeper=not keeper.unavailable_reason), *decisions]


def find_file_keep_reason(keeper: ImageHandle, image: ImageHandle) -> str | None:
    """Compare the files of two images, and return why that of `image` must be retained for its content, or None."""
    comparison = compare_files(keeper, image)
    return _find_content_keep_reason(comparison and comparison.quality)


def _find_content_keep_reason(quality: QualityComparison | None) -> str | None:
    """Return why the second file of `quality` must be retained for its pixels or its metadata, or None."""
    if quality is None:
        return "it differs from the keeper by more than resizing and compression explain"
    return quality.get_keep_reason()


def _select_keeper(
    contents: list[IdenticalFiles], partitioner: CopyPartitioner, policy: RetentionPolicy
) -> IdenticalFiles:
    """Return the best of `contents`, each of which is a list of identical files, among those of top precedence."""
    # If no file can be read, a capture date is the only evidence of the original.
    keeper_files, *candidates = sorted(
        contents, key=lambda files: (policy.get_precedence(files[0]), not (files[0].file or files[0].taken_at))
    )
    for files in candidates:
        if policy.get_precedence(files[0]) != policy.get_precedence(keeper_files[0]):
            break
        quality = partitioner.compare_pair(keeper_files[0], files[0]).quality
        sorts_first = policy.get_sort_key(files[0]) < policy.get_sort_key(keeper_files[0])
        if quality and not quality.is_first_better and (quality.swap_sides().is_first_better or sorts_first):
            keeper_files = files
    return keeper_files


def _decide(
    image: StoredImage, reference: StoredImage, policy: RetentionPolicy, content_reason: str | None, spare_reason: str
) -> RetentionDecision:
    selection = policy.get_selection(image, reference)
    keep_reason = policy.find_keep_reason(image, reference, selection) or content_reason
    reason = f"Kept: {keep_reason}." if keep_reason else f"Spare: {spare_reason}."
    return RetentionDecision(image, reference, reason, "identical", 1.0, spare=not keep_reason, selection=selection)


def _decide_identical(image: StoredImage, reference: StoredImage, policy: RetentionPolicy) -> RetentionDecision:
    return _decide(image, reference, policy, None, f"it has the same bytes as image {reference.id}")


def _retry_per_file_system(decisions: list[RetentionDecision], policy: RetentionPolicy) -> None:
    """Decide each retained file again, beside the first retained one on its file system. All have the same bytes."""
    first_by_device: dict[int, StoredImage] = {}
    for index, decision in enumerate(decisions):
        file, keeper_file = decision.image.file, decision.reference.file
        if decision.spare or not (file and keeper_file):
            continue
        first = first_by_device.setdefault(file.stat_result.st_dev, decision.image)
        is_backup_drive = file.stat_result.st_dev != keeper_file.stat_result.st_dev and (
            count_backup_directories(file.path) > count_backup_directories(keeper_file.path)
        )
        if first is not decision.image and not is_backup_drive:
            retried = _decide_identical(decision.image, first, policy)
            decisions[index] = retried if retried.spare else decision


def _explain_keeper(
    keeper: StoredImage, others: list[StoredImage], advantages: list[str], policy: RetentionPolicy
) -> str:
    if keeper.unavailable_reason:
        return f"Kept: {keeper.unavailable_reason}."
    if policy.is_user_selected_keeper(keeper):
        return "Keeper: you chose it."
    if any(policy.get_preference_rank(keeper) < policy.get_preference_rank(other) for other in others):
        return "Keeper: it is preferred."
    if advantages:
        return f"Keeper: it {advantages[0]}."
    return "Keeper: it ranks first by location, dependent files, name and age."


def _count_freed_bytes(spares: list[RetentionDecision]) -> None:
    """Set `freed`. A file with several hard links counts once, and only if all of them are spare."""
    file_stats = [(decision, decision.image.file.stat_result) for decision in spares if decision.image.file]
    link_counts = Counter((stat_result.st_dev, stat_result.st_ino) for _, stat_result in file_stats)
    for decision, stat_result in file_stats:
        if (
            stat_result.st_nlink <= 1
            or link_counts.pop((stat_result.st_dev, stat_result.st_ino), 0) >= stat_result.st_nlink
        ):
            decision.freed = stat_result.st_size
