"""Implements `Collection.add`, which stores in-memory images under caller-supplied names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from numbers import Integral
from typing import Any

from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import CbirError, FeaturesError, ImageError, OptionError
from sqlcbir.extractors.registry import Extractor
from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.imaging.decode import ImageSource
from sqlcbir.ingest.backfill.embeddings import EnabledChannel, add_embeddings, enable_channels, get_preprocessors
from sqlcbir.ingest.backfill.pipeline import run_backfill
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.extraction.worker import ExtractionTask, finish_extraction, start_extraction
from sqlcbir.ingest.metadata_option import apply_metadata_option
from sqlcbir.ingest.sidecars import SidecarFinder, load_sidecars
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.preprocessing import ModelInput
from sqlcbir.models.registry import ModelChannel
from sqlcbir.store.database import Database
from sqlcbir.store.image_record import ImageAttributes, ImageRecord
from sqlcbir.store.writer import write_records, write_session

type NamedImages = Iterable[tuple[str | int, ImageSource]] | Mapping[Any, ImageSource]
# A record and its preprocessed input per model channel. The inputs are copies, because the caller may mutate the image.
type _PreparedRecord = tuple[ImageRecord, dict[str, ModelInput]]

_ROWS_PER_TRANSACTION = 1000
_ITEM_ERRORS = FeaturesError, ImageError, OptionError


def add_images(
    database: Database,
    items: NamedImages,
    extractors: Sequence[Extractor],
    requested_channels: Sequence[ModelChannel],
    models: ModelLoader,
    stores_metadata: bool | None,
    device: str,
) -> list[int]:
    """Store each (name, image or features blob) pair in `items`, and return the ids in order.

    An existing name keeps its id. Invalid items are skipped, and reported in one error after the others are stored.
    """
    pairs = items.items() if isinstance(items, Mapping) else items
    stored_ids: list[tuple[str, int]] = []
    item_errors: dict[str, tuple[type[CbirError], str]] = {}
    sidecar_finder = SidecarFinder(SourceFileResolver(database.file, True))

    def prepare_records(channels: list[EnabledChannel]) -> Iterator[_PreparedRecord]:
        for item_number, item in enumerate(pairs, start=1):
            name = f"item {item_number}"
            try:
                name = _parse_item_name(item)
                yield _prepare_record(name, item[1], extractors, channels, sidecar_finder)
            except _ITEM_ERRORS as error:
                # Store only the type and message: the exception's traceback would keep the image in memory.
                item_errors[name] = (
                    next(error_type for error_type in _ITEM_ERRORS if isinstance(error, error_type)),
                    str(error),
                )

    with write_session(database):
        extractors = apply_metadata_option(database, extractors, stores_metadata)
        channels = enable_channels(database, requested_channels, models, device)
        for batch in batched(prepare_records(channels), _ROWS_PER_TRANSACTION):
            blobs = add_embeddings(channels, [(record.features, model_inputs) for record, model_inputs in batch])
            records = [record._replace(features=features) for (record, _), features in zip(batch, blobs, strict=True)]
            stored_ids += [
                (record.file_stat.path, image_id)
                for record, (image_id, _) in zip(records, write_records(database, records), strict=True)
            ]
        if backfilled_channels := [channel for channel in channels if channel.channel in requested_channels]:
            run_backfill(IngestContext(database, workers=1, enabled_channels=backfilled_channels))
    if item_errors:
        raise _make_combined_error(item_errors, dict(stored_ids))
    return [image_id for _, image_id in stored_ids]


def _make_combined_error(item_errors: dict[str, tuple[type[CbirError], str]], ids: dict[str, int]) -> CbirError:
    """Return one error for all `item_errors`, with the type of the first and the attributes `failures` and `ids`."""
    failures = {name: reason for name, (_, reason) in item_errors.items()}
    lines = [f"{name}: {reason}" for name, reason in failures.items()]
    error_type, _ = next(iter(item_errors.values()))
    error = error_type("\n".join([*lines, f"Not stored: {len(item_errors):,}. Stored: {len(ids):,}."]))
    vars(error).update(failures=failures, ids=ids)
    return error


def _prepare_record(
    name: str,
    image: ImageSource,
    extractors: Sequence[Extractor],
    channels: list[EnabledChannel],
    sidecar_finder: SidecarFinder,
) -> _PreparedRecord:
    """Build the record and the model inputs for `image`, which may also be a features blob."""
    if blob.is_features(image):
        features = blob.validate_blob(image)
        for enabled_channel in channels:
            enabled_channel.require_in_features(features)
        return ImageRecord(FileStat(name), ImageAttributes({}), features), {}
    if isinstance(image, bytearray | memoryview):
        image = bytes(image)
    file_stat = FileStat(name, len(image) if isinstance(image, bytes) else None)
    task = ExtractionTask(b"", extractors, get_preprocessors(channels))
    if isinstance(image, str | os.PathLike):
        path = os.path.abspath(os.fsdecode(image))
        task = task._replace(sidecars=load_sidecars(sidecar_finder.find_sidecars(path).paths, file_stat, path)[0])
    extracted = finish_extraction(start_extraction(image, task))
    return ImageRecord(file_stat, extracted.attributes, extracted.features), extracted.model_inputs


def _parse_item_name(item: object) -> str:
    """Validate that `item` is a (name, image) pair, and return the name as text."""
    if isinstance(item, str | bytes) or not isinstance(item, Sequence) or len(item) != 2:
        raise OptionError(f"Expected pairs of a name and an image, got {type(item).__name__}.")
    name = item[0]
    if isinstance(name, Integral):
        return str(int(name))
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str) or not text or re.search("[\0\ud800-\udfff]", text):
        raise OptionError(
            f"Expected an image's name as an integer, or text that is not empty and has no NUL, got {name!r}."
        )
    return text
