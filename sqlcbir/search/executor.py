"""Executes a search request. This is the entry point for SQL, Python, the command line and Datasette."""

import logging

import numpy as np

from sqlcbir.errors import OptionError
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.decode import ImageSource, decode_image
from sqlcbir.models.features import compute_features
from sqlcbir.models.loader import ModelLoader
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.filter import bind_to_tables
from sqlcbir.search.query.options import CROP, OFFSET, K
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.rankers.base import Ranker, make_ranker
from sqlcbir.search.results import Match, Matches
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.database import Database
from sqlcbir.store.images import has_frames, read_feature_rows, read_path_fields, read_thumbnail
from sqlcbir.store.linked_tables.records import find_stale_ids, read_records
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.schema import require_collection


def find_matches(database: Database, index: FeatureIndex, request: SearchRequest, models: ModelLoader) -> Matches:
    """Run `request` in one snapshot of `database`, and return the requested page of matches."""
    with database.snapshot():
        format_version = require_collection(database)
        bind_to_tables(database, request, sources := read_sources(database))
        request.groups_by_video = has_frames(database, format_version)
        if sources and request[OFFSET] > 0:  # Stale images must not count toward the offset.
            request.stale_ids.update(find_stale_ids(database, sources).tolist())
        ranker = make_ranker(database, index, request, models)
        if not request[K]:
            return Matches()
        examples = _load_example_features(ranker)
        while True:
            ranking = ranker.rank(*examples, slice(request[OFFSET], request[OFFSET] + request[K]))
            columns = {
                name: column.tolist() if isinstance(column, np.ndarray) else column for name, column in ranking.items()
            }
            records = read_records(database, columns["id"], sources)
            if records.stale_ids <= request.stale_ids:
                break
            # A linked table changed after its ingest. Rank again without the stale images.
            request.stale_ids.update(
                records.stale_ids, () if request.stale_ids else find_stale_ids(database, sources).tolist()
            )
            ranker = make_ranker(database, index, request, models)
        path_fields = read_path_fields(database, columns["id"], format_version, request.groups_by_video)
        for image_id, record in records.by_id.items():
            path_fields[image_id] |= record.get_match_fields()
    # Columns that are not fields of `Match` go into `Match.others`.
    if extra_columns := {name: columns.pop(name) for name in columns.keys() - Match.__slots__}:
        columns["others"] = [
            dict(zip(extra_columns, row, strict=True)) for row in zip(*extra_columns.values(), strict=True)
        ]
    ids = columns.pop("id")
    for name, column in columns.items():
        for image_id, value in zip(ids, column, strict=True):
            if image_id in path_fields:
                path_fields[image_id][name] = value
    matches = Matches([Match(image_id, **path_fields[image_id]) for image_id in ids if image_id in path_fields])
    matches.left_out = ranker.left_out
    if matches.warning:
        logging.getLogger("sqlcbir").warning(matches.warning)
    return matches


def _load_example_features(ranker: Ranker) -> tuple[list[bytes], list[bytes]]:
    """Return the positive and the negative examples of `ranker.request`. A crop applies to the first positive one."""
    request = ranker.request
    examples = [
        _load_features(ranker, example, request[CROP] if index == 0 else None)
        for index, example in enumerate([*request.positive_examples, *request.negative_examples])
    ]
    return examples[: len(request.positive_examples)], examples[len(request.positive_examples) :]


def _load_features(ranker: Ranker, example: ImageSource | int, crop: Crop | None) -> bytes:
    """Return the features blob of `example` within `crop`. An integer is the id of a stored image."""
    database = ranker.database
    if isinstance(example, int):
        rows = read_feature_rows(database, [example])
        if not rows:
            raise OptionError(f"There is no image with the id {example}. The ids are in cbir_images.")
        if crop is None:
            return validate_feature_rows(rows)[1][0]
        example, crop = read_thumbnail_crop(database, example, crop)
    return compute_features(example, crop, ranker.model_channels, ranker.models)


def read_thumbnail_crop(database: Database, image_id: int, crop: Crop) -> tuple[bytes, Crop]:
    """Return the JPEG thumbnail of `image_id`, and `crop` scaled to the thumbnail's coordinates.

    The original file is not opened, because a path stored in a database is untrusted.
    """
    stored = read_thumbnail(database, image_id)
    if stored is None:
        raise OptionError(f"Image {image_id} has no thumbnail to crop. Give the image itself instead of its id.")
    jpeg, width, height = stored
    thumbnail = decode_image(jpeg)
    width, height = width or thumbnail.width, height or thumbnail.height
    crop.require_inside(width, height)
    return jpeg, crop.scale_by(thumbnail.width / width, thumbnail.height / height)
