"""The `duplicate` and `leak` checks. A finding names the redundant image, and its related image is one to retain."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from sqlcbir.audit.checks import CheckSkippedError
from sqlcbir.audit.dataset import AuditDataset, SplitMember
from sqlcbir.audit.results import AuditFinding
from sqlcbir.dedup.grouping.pipeline import find_duplicates
from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.dedup.options import DuplicateOptions
from sqlcbir.filesystem.source_files import FileAllowlist
from sqlcbir.imaging.formats import detect_format_from_name
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.store.database import Database

_DESCRIPTIONS = {"identical": "identical to", "copy": "a copy of", "edit": "a crop or edit of"}


class CopyChecks:
    """Finds the copies within a split and across splits. `originals` selects the files that may be read."""

    def __init__(
        self,
        database: Database,
        index: FeatureIndex,
        dataset: AuditDataset,
        originals: FileAllowlist,
        progress: ProgressCallback,
    ) -> None:
        self._database, self._index, self._dataset = database, index, dataset
        self._originals, self._progress = originals, progress

    def find_duplicates(self, mislabeled_ids: Container[int]) -> list[AuditFinding]:
        """Return every copy but one in each split. That one is in `mislabeled_ids` only if all of them are."""
        findings = []
        for group in self._find_groups(DuplicateOptions("copy", scope=frozenset(self._dataset.paths))):
            members_by_rank = defaultdict(list)
            for member in group:
                members_by_rank[self._dataset.split_ranks.get(member.id)].append(member)
            for members in members_by_rank.values():
                retained = min(members, key=lambda member: (member.is_stale, member.id in mislabeled_ids))
                findings += [
                    self._make_finding("duplicate", member, retained, "another image")
                    for member in members
                    if member is not retained and not _is_same_file_or_raw_pair(member, retained)
                ]
        return findings

    def find_leaks(self, redundant_ids: Container[int]) -> list[AuditFinding]:
        """Return the images that match one in a split of a lower rank. That one is not in `redundant_ids`."""
        ranks, split_members, findings = self._dataset.split_ranks, self._dataset.split_members, []
        if len({member.rank for members in split_members.values() for member in members}) < 2:
            raise CheckSkippedError(
                "There are no splits to compare. Name the directories train, val and test, or give --split."
            )
        first_rank, last_rank = min(ranks.values()), max(ranks.values())
        options = DuplicateOptions(
            "edit",
            scope=frozenset(ranks),
            where=frozenset(image_id for image_id, rank in ranks.items() if rank > first_rank),
            among=frozenset(image_id for image_id, rank in ranks.items() if rank < last_rank),
        )
        reported_ids = set()
        for group in self._find_groups(options):
            # An image whose file is gone must not make the only remaining one look redundant.
            present = [member for member in group if not member.is_stale] or group
            lowest_rank = min(ranks[member.id] for member in present)
            sources = [member for member in present if ranks[member.id] == lowest_rank]
            sources = [member for member in sources if member.id not in redundant_ids] or sources
            direct_sources = {source.compared_with: source for source in sources}
            sources_by_id = {source.id: source for source in sources}
            for member in group:
                if ranks[member.id] > lowest_rank:
                    source = sources_by_id.get(member.compared_with) or direct_sources.get(member.id) or sources[0]
                    split_name = split_members[source.id][0].split
                    finding = self._make_finding("leak", member, source, f"an image in {split_name}")
                    findings += [_locate_finding(finding, split_member) for split_member in split_members[member.id]]
                    reported_ids.add(member.id)
        for image_id, (first, *others) in split_members.items():
            for other in () if image_id in reported_ids else others:
                if other.rank > first.rank:
                    reason = f"the same file as an image in {first.split}, through a symbolic link"
                    finding = self._dataset.make_finding("leak", image_id, 1, reason, image_id)
                    findings.append(_locate_finding(finding, other))
        return findings

    def _find_groups(self, options: DuplicateOptions) -> list[list[Duplicate]]:
        return find_duplicates(self._database, self._index, self._originals, self._progress, options)

    def _make_finding(self, check: str, member: Duplicate, related: Duplicate, related_name: str) -> AuditFinding:
        # A member's kind and score are relative to the image that it was compared with, which may be a third one.
        edges = [image for image, other in ((member, related), (related, member)) if image.compared_with == other.id]
        weakest = min(edges or (member, related), key=lambda image: image.score or 1)
        orientation = f", {weakest.orientation}" if edges and weakest.orientation != "upright" else ""
        reason = f"{_DESCRIPTIONS[weakest.kind or 'copy']} {related_name}{orientation}"
        return self._dataset.make_finding(check, member.id, weakest.score or 0, reason, related.id)


def _locate_finding(finding: AuditFinding, member: SplitMember) -> AuditFinding:
    """Return `finding`, or if `member` is a link to its image, a finding that names that link."""
    return finding if member.link_path is None else replace(finding, id=None, path=member.link_path)


def _is_same_file_or_raw_pair(member: Duplicate, retained: Duplicate) -> bool:
    """Return True for a file and the record that names it, and for a RAW file and its rendering."""
    is_raw_pair = sum(detect_format_from_name(image.path) == "RAW" for image in (member, retained)) == 1
    return is_raw_pair or (member.path == retained.path and not (member.table and retained.table))
