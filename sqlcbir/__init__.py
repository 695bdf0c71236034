"""Search by image inside SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING

from sqlcbir.errors import CbirError

__all__ = [
    "AuditFinding",
    "AuditReport",
    "BackfillCounts",
    "CbirError",
    "CodebookInfo",
    "Collection",
    "CollectionInfo",
    "Duplicate",
    "FileLookupResult",
    "IngestReport",
    "ListedImage",
    "LookupMatch",
    "LookupResult",
    "Match",
    "Matches",
    "RetrievalMetrics",
    "SkippedFile",
    "TableInfo",
    "TrashReport",
    "TrashedFile",
    "features",
    "register",
]

# The public names by module. They are imported on first use, so that `--help` loads no NumPy or Pillow.
_LAZY_EXPORTS = {
    "sqlcbir.audit.results": ["AuditFinding", "AuditReport"],
    "sqlcbir.collection": ["Collection"],
    "sqlcbir.dedup.grouping.results": ["Duplicate"],
    "sqlcbir.dedup.lookup.results": ["FileLookupResult", "LookupMatch", "LookupResult"],
    "sqlcbir.dedup.trash.results": ["SkippedFile", "TrashedFile", "TrashReport"],
    "sqlcbir.functions.registration": ["register"],
    "sqlcbir.ingest.report": ["BackfillCounts", "IngestReport"],
    "sqlcbir.models.features": ["features"],
    "sqlcbir.results": ["CodebookInfo", "CollectionInfo", "TableInfo"],
    "sqlcbir.search.evaluation": ["RetrievalMetrics"],
    "sqlcbir.search.results": ["ListedImage", "Match", "Matches"],
}

if TYPE_CHECKING:
    from sqlcbir.audit.results import AuditFinding, AuditReport
    from sqlcbir.collection import Collection
    from sqlcbir.dedup.grouping.results import Duplicate
    from sqlcbir.dedup.lookup.results import FileLookupResult, LookupMatch, LookupResult
    from sqlcbir.dedup.trash.results import SkippedFile, TrashedFile, TrashReport
    from sqlcbir.functions.registration import register
    from sqlcbir.ingest.report import BackfillCounts, IngestReport
    from sqlcbir.models.features import features
    from sqlcbir.results import CodebookInfo, CollectionInfo, TableInfo
    from sqlcbir.search.evaluation import RetrievalMetrics
    from sqlcbir.search.results import ListedImage, Match, Matches
else:  # A type checker that sees `__getattr__` accepts any misspelt name.

    def __getattr__(name: str) -> object:
        for module_name, names in _LAZY_EXPORTS.items():
            if name in names:
                return getattr(import_module(module_name), name)
        raise AttributeError(f"module 'sqlcbir' has no attribute {name!r}")
