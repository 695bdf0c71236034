"""The options and shared state of one ingest."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from sqlcbir.concurrency import CPU_COUNT
from sqlcbir.extractors.registry import Extractor
from sqlcbir.filesystem.paths import to_absolute_path
from sqlcbir.ingest.backfill.embeddings import EnabledChannel
from sqlcbir.ingest.report import IngestReport, ProgressCallback, ignore_progress
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import ModelChannel
from sqlcbir.store.database import Database
from sqlcbir.validation import parse_integer

# Above this thread count, throughput is limited by the work that holds the GIL.
_MAX_DEFAULT_WORKERS = 16
# A batch of this size holds the write lock for a few milliseconds.
ROWS_PER_TRANSACTION = 256


@dataclass
class IngestContext:
    """The state that all stages of an ingest share. `Collection.ingest` documents the options."""

    database: Database
    workers: int
    executor: Executor | None = None
    exclude: list[str] = field(default_factory=list)
    drop_exclusions: list[str] = field(default_factory=list)
    extractors: Sequence[Extractor] = ()
    stores_metadata: bool | None = None
    video: bool | None = None  # `apply_video_options` replaces None, here and below, with the remembered value.
    frame_interval: float | None = None
    prune: bool = False
    force: bool = False
    channels: Sequence[ModelChannel] = ()  # The requested model channels.
    enabled_channels: Sequence[EnabledChannel] = ()  # Those, and the ones that an earlier ingest enabled.
    models: ModelLoader = field(default_factory=ModelLoader)
    device: str = "auto"
    progress: ProgressCallback = ignore_progress
    report: IngestReport = field(default_factory=IngestReport)
    is_rescan: bool = False  # True if the paths are stored directories instead of arguments.
    is_quiet: bool = False  # Suppresses the warnings that an earlier scan of the same paths has logged.
    stores_file_paths: bool = True  # False if stored paths name rows of a linked table instead of files.
    base_directory: str = field(init=False)  # The directory that stored paths are relative to.

    def __post_init__(self) -> None:
        self.base_directory = self.database.directory

    def to_absolute_path(self, stored_path: str) -> str:
        """Return the absolute path for `stored_path`."""
        return to_absolute_path(stored_path, self.base_directory)


def resolve_worker_count(workers: int | None) -> int:
    """Validate `workers`, or return the default for this machine if it is None."""
    if workers is None:
        return min(CPU_COUNT, _MAX_DEFAULT_WORKERS)
    return parse_integer(workers, "workers", 1)
