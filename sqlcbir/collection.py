"""`Collection`, the public API for the images in one database."""

# This lets `inspect.signature` work on methods whose types are imported only under TYPE_CHECKING.
from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Unpack

import sqlcbir
from sqlcbir.descriptors.channels.registry import normalize_channel_name
from sqlcbir.drawing.output_file import check_output_path, check_report_path, save_image
from sqlcbir.errors import OptionError
from sqlcbir.extractors.registry import select_extractors
from sqlcbir.ingest.report import IngestReport, ProgressCallback, ignore_progress
from sqlcbir.models.loader import ModelLoader, ModelPaths, make_model_loader
from sqlcbir.models.registry import select_model_channels
from sqlcbir.results import CodebookInfo, CollectionInfo
from sqlcbir.scoring.weights import WeightsLike
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.query.options import METHOD, OPTIONS, K
from sqlcbir.search.query.parsers import parse_condition
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import ListedImage, Matches
from sqlcbir.search.stored_channels import export_channel, read_channel
from sqlcbir.store import codebook
from sqlcbir.store.database import Connection, Database, SqlParams
from sqlcbir.store.linked_tables.setup import TableOptions
from sqlcbir.store.schema import ensure_collection, require_collection
from sqlcbir.store.summary import read_collection_info
from sqlcbir.validation import parse_integer, reject_unknown_keywords

# The methods import their implementations lazily, so that `info` and `search` start faster.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray
    from PIL import Image

    from sqlcbir.audit.results import AuditReport
    from sqlcbir.dedup.grouping.results import Duplicate
    from sqlcbir.dedup.lookup.results import FileLookupResult, LookupResult
    from sqlcbir.dedup.options import DuplicateFilters
    from sqlcbir.dedup.trash.results import TrashedFile, TrashReport
    from sqlcbir.drawing.contact_sheets import DrawableResult, SheetSource
    from sqlcbir.filesystem.source_files import FileAllowlist
    from sqlcbir.imaging.decode import ImageSource
    from sqlcbir.ingest.add import NamedImages
    from sqlcbir.search.evaluation import RetrievalMetrics

type ImageSources = ImageSource | Iterable[ImageSource] | None
type ImageIds = int | Iterable[int] | None


class Collection:
    """The images in the database of `connection`, which comes from apsw, `sqlite3`, sqlite-utils or SQLAlchemy.

    Like an SQLite extension, it uses that connection and never opens the file itself. It registers the SQL functions on
    the connection unless `register` is false. The first `ingest` or `add` creates the tables. `models` is one or more
    model directories to use instead of the downloaded models.
    """

    def __init__(
        self, connection: Connection, register: bool = True, *, models: ModelPaths | ModelLoader = None
    ) -> None:
        self._models = make_model_loader(models)
        register_functions = partial(sqlcbir.register, models=self._models) if register else None
        self._database = Database(connection, on_reconnect=register_functions)
        self._index = get_feature_index(self._database)
        if register_functions:
            register_functions(connection)

    @reject_unknown_keywords
    def ingest(
        self,
        *paths: str | os.PathLike[str],
        table: str | None = None,
        column: str | None = None,
        title: str | None = None,
        key_column: str | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        exclude: str | Iterable[str] = (),
        drop_exclusion: str | Iterable[str] = (),
        thumbnails: bool = True,
        lookup: bool = True,
        metadata: bool | None = None,
        video: bool | None = None,
        frame_interval: float | None = None,
        prune: bool = False,
        force: bool = False,
        subject: bool = False,
        text: bool = False,
        model: ModelPaths = None,
        device: str = "auto",
        progress: ProgressCallback | None = None,
    ) -> IngestReport:
        """Add the images in the directories and files in `paths`, update those already stored, and return a report.

        Args:
            paths: If empty, the directories and tables of earlier ingests are rescanned. With `table`, these are the
                directories from which its files may be read.
            table: A user table or view whose images are stored. It is recorded for later runs.
            column: The table's image column, with blobs or with paths relative to the database's directory.
            title: The table's title column. Matches include its value.
            key_column: A unique column to use as the key, instead of the primary key. Required for a view.
            workers: The number of images to process in parallel. By default, one per core.
            executor: Runs the extraction and the models. `workers` is then its number of concurrent tasks.
            exclude: Globs of the files and directories to skip. They are stored for each directory in `paths`.
            drop_exclusion: Stored globs to remove from the directories in `paths`.
            thumbnails: Whether to store thumbnails.
            lookup: Whether to store the keypoints for finding crops and edits, and backfill rows that lack them.
            metadata: Whether to store metadata, now and in later runs. False erases what is stored. A new database
                stores it, and one from release 0.2.0 or earlier does not until this is true.
            video: Whether to store sampled frames of videos, now and in later runs. False keeps those already stored.
            frame_interval: The seconds between frames, instead of the default sampling. It implies `video`, and applies
                to later runs until `video` is false.
            prune: Whether to delete the rows of files that are missing from `paths`.
            force: Whether to trust a directory that appears to be unmounted or on a different volume.
            subject: Whether to compute the `subject` channel, now and in later runs. This may download its model.
            text: As `subject`, for the `text` channel, which text queries require.
            model: One or more model directories. Every image gets each model's channel, and this object
                keeps using the directory for new images and queries.
            device: Where the models run: "cpu", "cuda", "cuda:N", "mps", or "auto" for a GPU if one works.
            progress: Called with the stage name, the count of finished files, and their total or None.
        """
        from sqlcbir.filesystem.globs import parse_globs
        from sqlcbir.ingest.context import IngestContext, resolve_worker_count
        from sqlcbir.ingest.pipeline import run_ingest
        from sqlcbir.ingest.videos import parse_video_options
        from sqlcbir.models.devices import parse_device

        device = parse_device(device)
        video, frame_interval = parse_video_options(video, frame_interval)
        if table is None and (column or title or key_column):
            raise OptionError("--column, --title and --key-column require a table. Name it with --table.")
        table_options = None if table is None else TableOptions(table, column, title, key_column)
        with self._models.load_for_ingest(
            select_model_channels({"subject": subject, "text": text}), model
        ) as requested_channels:
            context = IngestContext(
                self._database,
                workers=resolve_worker_count(workers),
                executor=executor,
                exclude=parse_globs(exclude),
                drop_exclusions=parse_globs(drop_exclusion),
                extractors=select_extractors(thumbnails=thumbnails, lookup=lookup),
                stores_metadata=metadata,
                video=video,
                frame_interval=frame_interval,
                prune=prune,
                force=force,
                channels=requested_channels,
                models=self._models,
                device=device,
                progress=progress or ignore_progress,
            )
            return run_ingest(context, paths, table_options)

    @reject_unknown_keywords
    def add(
        self,
        items: NamedImages,
        *,
        thumbnails: bool = True,
        lookup: bool = True,
        metadata: bool | None = None,
        subject: bool = False,
        text: bool = False,
        model: ModelPaths = None,
        device: str = "auto",
    ) -> list[int]:
        """Store `items`, a mapping or pairs of name and image or features blob, and return their ids.

        An integer name, such as a key of a user table, is stored as text. If some images cannot be read, the others are
        stored, and then a single error is raised. Its `failures` maps each failed name to the reason, and its `ids`
        maps each stored name to its id. The keywords are as for `ingest`.
        """
        from sqlcbir.ingest.add import add_images
        from sqlcbir.models.devices import parse_device

        device = parse_device(device)
        with self._models.load_for_ingest(
            select_model_channels({"subject": subject, "text": text}), model
        ) as requested_channels:
            return add_images(
                self._database,
                items,
                select_extractors(thumbnails=thumbnails, lookup=lookup),
                requested_channels,
                self._models,
                metadata,
                device,
            )

    def remove(
        self,
        *paths: str | os.PathLike[str],
        id: ImageIds = None,
        key: object = None,
        table: str | None = None,
        where: str | None = None,
        params: SqlParams | None = None,
    ) -> int:
        """Delete images from the database, erase their data from its file, and return their count.

        `paths` are files and directories, which need not exist, or names passed to `add`. `id` is one or more image
        ids. `where` is an SQL condition on `cbir_images`, with `params`; it filters `paths` and `id` if they are set. A
        path or id that is not stored raises an error, and nothing is removed. No image file is modified. `key` and
        `table` are as for `search`. `table` alone undoes the ingest of that table.
        """
        from sqlcbir.ingest.remove import remove_images

        return remove_images(self._database, paths, id, key, table, *parse_condition(where, params))

    @reject_unknown_keywords
    def search(
        self,
        query: ImageSources = None,
        k: int = K.default,
        *,
        id: ImageIds = None,
        key: object = None,
        table: str | None = None,
        method: str = METHOD.default,
        weights: WeightsLike = None,
        unlike: ImageSources = None,
        unlike_id: ImageIds = None,
        unlike_key: object = None,
        text: str | None = None,
        unlike_text: str | None = None,
        vectors: Mapping[str, ArrayLike] | None = None,
        color: str | Mapping[str, float] | Sequence[str] | None = None,
        sketch: ImageSource | None = None,
        crop: str | Sequence[float] | None = None,
        any_orientation: bool = False,
        clusters: int | None = None,
        min_score: float | None = None,
        where: str | None = None,
        params: SqlParams | None = None,
        match: str | None = None,
        near: str | Sequence[float] | None = None,
        group_by: str | None = None,
        offset: int = 0,
        explain: bool = False,
    ) -> Matches:
        """Return the top `k` matches, in descending order of score. Ties are broken by id.

        >>> photos.search("query.jpg", 5, weights="color=3,texture=1", where="width > :w", params={"w": 1000})

        Args:
            query: One or more positive examples (a path, encoded bytes, a PIL image, an array or a features blob).
            k: The maximum number of matches.
            id: One or more ids of stored images to use as positive examples.
            key: One or more keys of records whose images are positive examples. A composite key is a tuple.
            table: Restricts the search to this table's images. `key` refers to it, and `where` may use its columns.
            method: "blend", "related", "clusters" or "centroid". An unsupported option for the method is an error.
            weights: A number from 0 (structure) to 1 (colour), or a weight for each channel.
            unlike: One or more negative examples, in the forms of `query`.
            unlike_id: Negative examples by image id.
            unlike_key: Negative examples by record key.
            text: A text query that the images should match. This requires the `text` channel.
            unlike_text: A text query that the images should not match.
            vectors: Query vectors by custom channel name: {"clip": vector}.
            color: Colours to look for, each with an optional percentage: "#c00:60,white:20".
            sketch: An image of colour patches to match by position. Transparent pixels are ignored.
            crop: A region of the first positive example, as "X,Y,W,H" or four numbers, in pixels after EXIF rotation.
            any_orientation: Whether to match rotated and mirrored images, and set each match's `orientation`.
            clusters: The number of clusters that the clusters method compares, from 1 to 8.
            min_score: The minimum score of a match.
            where: An SQL condition on `cbir_images` and the metadata columns, which is applied before the top k.
            params: The values of the condition's parameters, by name or in order.
            match: Words that an image's path, title, caption, keywords, people or place must all contain.
            near: "LAT,LON,KM" or three numbers: a point in signed degrees, and the maximum distance from it.
            group_by: An SQL expression. Only the best match for each of its values is ranked, and an image for which it
                is NULL stands alone. By default each video is a group, and "id" gives every frame.
            offset: The number of top matches to skip.
            explain: Whether to set each match's `channels` to each channel's score and weight.

        The result's `left_out` is the count of images that were not ranked because they lack a weighted channel.
        """
        from sqlcbir.search.executor import find_matches

        options = {
            "query": query,
            "k": k,
            "id": id,
            "key": key,
            "table": table,
            "method": method,
            "weights": weights,
            "unlike": unlike,
            "unlike_id": unlike_id,
            "unlike_key": unlike_key,
            "text": text,
            "unlike_text": unlike_text,
            "vectors": vectors,
            "color": color,
            "sketch": sketch,
            "crop": crop,
            "any_orientation": any_orientation,
            "clusters": clusters,
            "min_score": min_score,
            "where": where,
            "params": params,
            "match": match,
            "near": near,
            "group_by": group_by,
            "offset": offset,
            "explain": explain,
        }
        matches = find_matches(self._database, self._index, SearchRequest(options), self._models)
        matches.render_html = self._render_html
        return matches

    @reject_unknown_keywords
    def list_images(
        self,
        *,
        where: str | None = None,
        params: SqlParams | None = None,
        match: str | None = None,
        near: str | Sequence[float] | None = None,
        table: str | None = None,
        sort: str = "path",
        descending: bool = False,
        limit: int | None = None,
    ) -> Iterator[ListedImage]:
        """Yield up to `limit` images that pass the filters, which are as for `search`, with their metadata.

        Trashed images are omitted, and each video appears once. `sort` is a column or an SQL expression, which may use
        the named `params`. NULL values come last, and ties are broken by id.
        """
        from sqlcbir.search.listing import list_images

        filters = {"where": where, "params": params, "match": match, "near": near, "table": table}
        return list_images(self._database, filters, sort, descending, limit)

    def neighbors(
        self,
        k: int = 5,
        *,
        weights: WeightsLike = None,
        any_orientation: bool = False,
        min_score: float | None = None,
        where: str | None = None,
        among: str | None = None,
        table: str | None = None,
        params: SqlParams | None = None,
        video_frames: bool = False,
        workers: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[int, Matches]]:
        """Yield each image's id and its `k` nearest neighbours, as `search` ranks them, in ascending order of id.

        >>> for image_id, matches in photos.neighbors(5, where="path GLOB 'test/*'", among="path GLOB 'train/*'"): ...

        `where` selects the query images and `among` the candidate neighbours. Both are SQL conditions,
        with `params`. `workers` and `progress` are as for `ingest`, and the other keywords as for `search`.
        Trashed images are left out, as are the frames of videos unless `video_frames` is set.
        """
        from sqlcbir.search.neighbors import NeighborSearch

        options = {
            "k": k,
            "weights": weights,
            "any_orientation": any_orientation,
            "min_score": min_score,
            "table": table,
            "params": params,
        }
        search = NeighborSearch(
            self._database, self._index, SearchRequest(options, is_batch=True), where, among, video_frames
        )
        return search.iter_matches(workers, progress or ignore_progress)

    def lookup(
        self,
        image: ImageSource | None = None,
        *,
        id: int | None = None,
        key: object = None,
        table: str | None = None,
        where: str | None = None,
        params: SqlParams | None = None,
        originals: FileAllowlist = True,
    ) -> LookupResult:
        """Return the stored images that `image` copies, is cropped from, or contains, most confident first.

        The result is empty if there are none. `image` is a path, encoded bytes, a PIL image or an array. Alternatively,
        `id` selects a stored image, which does not match its own row. `where` is an SQL condition, with `params`, on
        the stored images that may match. `originals` selects the files that may be read to verify a copy: all (True),
        none (False), or those in a list of directories. `key` and `table` are as for `search`.
        """
        from sqlcbir.dedup.lookup.pipeline import look_up_image

        result = look_up_image(
            self._database, self._index, originals, image, id, key, where=where, params=params, table=table
        )
        result.render_html = self._render_html
        return result

    def lookup_files(
        self,
        *paths: str | os.PathLike[str],
        where: str | None = None,
        params: SqlParams | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[FileLookupResult]:
        """Run `lookup` for each image in `paths`. Each result has `query` (the path), `matches` and `error`."""
        from sqlcbir.dedup.lookup.batch import list_query_files, look_up_files
        from sqlcbir.dedup.lookup.pipeline import open_lookup_session

        with open_lookup_session(self._database, self._index, True, where, params) as session:
            yield from look_up_files(session, list_query_files(paths).image_paths, progress or ignore_progress)

    def new_files(
        self,
        *paths: str | os.PathLike[str],
        where: str | None = None,
        params: SqlParams | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[str]:
        """Return the image, video and audio files in `paths` that no stored file makes spare, and their companions."""
        from sqlcbir.dedup.lookup.new_files import find_new_files
        from sqlcbir.dedup.lookup.pipeline import open_lookup_session

        with open_lookup_session(self._database, self._index, True, where, params) as session:
            return find_new_files(self._database, session, paths, progress or ignore_progress).paths

    def duplicates(
        self,
        min_score: float | None = None,
        *,
        kind: str = "copy",
        where: str | None = None,
        among: str | None = None,
        table: str | None = None,
        params: SqlParams | None = None,
        prefer: str | Iterable[str] = (),
        originals: FileAllowlist = True,
        progress: ProgressCallback | None = None,
        cache: bool = True,
    ) -> list[list[Duplicate]]:
        """Return the groups of duplicate images, each with its keeper first. Nothing is deleted.

        `kind` is the loosest match kind to include: "identical", "copy", "edit" or "shot". `where` filters the result
        and never changes a keeper. `among` selects the images that may be keepers. Both are SQL conditions, with
        `params`. `prefer` has globs of the paths to keep, in order of precedence. `originals` is as for `lookup`; an
        image whose file may not be read is never spare. `progress` is as for `ingest`, and `table` and `min_score` are
        as for `search`. With `cache`, stored comparisons are reused, and new ones are stored if the database is
        writable and has no open transaction.
        """
        from sqlcbir.dedup.grouping.pipeline import find_duplicates
        from sqlcbir.dedup.options import parse_duplicate_options

        options = parse_duplicate_options(
            self._database,
            kind=kind,
            min_score=min_score,
            where=where,
            among=among,
            table=table,
            params=params,
            prefer=prefer,
            cache=cache,
        )
        return find_duplicates(self._database, self._index, originals, progress or ignore_progress, options)

    def trash_spares(
        self,
        min_score: float | None = None,
        *,
        groups: Iterable[Iterable[Duplicate]] | None = None,
        originals: FileAllowlist = True,
        progress: ProgressCallback | None = None,
        **filters: Unpack[DuplicateFilters],
    ) -> TrashReport:
        """Move the files that `duplicates` reports as spare to the trash, and verify each again before its move.

        The arguments are those of `duplicates`. Pass its result as `groups` instead to avoid a second search. The
        report has the `files` that were moved, and those `skipped`.
        """
        from sqlcbir.dedup.trash.operations import trash_files
        from sqlcbir.store.trash import recover_interrupted_operations

        recover_interrupted_operations(self._database)
        if groups is None:
            groups = self.duplicates(min_score, originals=originals, progress=progress, cache=False, **filters)
        elif filters or min_score is not None:
            raise OptionError(f"Pass {min(filters, default='min_score')} to duplicates(). It does not apply to groups.")
        spares = [member for group in groups for member in group if member.spare]
        return trash_files(self._database, spares, originals, progress or ignore_progress)

    def list_trash(self) -> list[TrashedFile]:
        """Return the files in the trash, sorted by original path."""
        from sqlcbir.dedup.trash.operations import list_trash

        return list_trash(self._database)

    def restore_files(self, *paths: str | os.PathLike[str], progress: ProgressCallback | None = None) -> TrashReport:
        """Restore the trashed files that were at or below `paths`, or all if it is empty. No file is overwritten."""
        from sqlcbir.dedup.trash.operations import restore_files

        return restore_files(self._database, paths, progress=progress or ignore_progress)

    def empty_trash(self, *, originals: FileAllowlist = True, progress: ProgressCallback | None = None) -> TrashReport:
        """Delete each trashed file that is still spare, and its row. The other files are reported as `skipped`."""
        from sqlcbir.dedup.trash.operations import empty_trash

        return empty_trash(self._database, originals, progress or ignore_progress)

    def evaluate(
        self,
        k: int = K.default,
        *,
        label: str | None = None,
        where: str | None = None,
        among: str | None = None,
        params: SqlParams | None = None,
        table: str | None = None,
        method: str = METHOD.default,
        weights: WeightsLike = None,
        clusters: int | None = None,
        queries: int = 1000,
        video_frames: bool = False,
    ) -> list[RetrievalMetrics]:
        """Return the retrieval metrics of `method` at `k`: first over all queries, then for each label.

        A result is relevant if it has the query's label. `label` is an SQL expression over `cbir_images` or the user's
        `table`; the default is the image's directory. If there are more than `queries` query images, a seeded sample is
        used. `where`, `among` and `video_frames` select the queries and the results, as for `neighbors`.
        """
        from sqlcbir.search.evaluation import evaluate_retrieval

        request = SearchRequest(
            {
                "k": k,
                "where": among,
                "params": params,
                "table": table,
                "method": method,
                "weights": weights,
                "clusters": clusters,
            },
            is_batch=True,
        )
        return evaluate_retrieval(
            self._database, self._index, request, label, where, parse_integer(queries, "queries", 1), video_frames
        )

    def audit(
        self,
        checks: str | Iterable[str] | None = None,
        *,
        label: str | None = None,
        split: str | None = None,
        where: str | None = None,
        params: SqlParams | None = None,
        table: str | None = None,
        weights: WeightsLike = None,
        video_frames: bool = False,
        report: str | os.PathLike[str] | None = None,
        originals: FileAllowlist = True,
        progress: ProgressCallback | None = None,
    ) -> AuditReport:
        """Return the bad images, duplicates, leaks, outliers and wrong labels. Nothing is changed.

        Args:
            checks: The names of one or more checks. By default, all of them.
            label: An SQL expression for an image's label. By default, its directory.
            split: An SQL expression for an image's split. By default, its train, val or test directory.
            where: An SQL condition, with `params`, that selects the images to audit.
            table: Restricts the audit to this table's images. The SQL may then use its columns.
            weights: The similarity for outliers and wrong labels. By default, `subject` if the images have it.
            video_frames: Whether to include the frames of videos.
            report: The path of an HTML file to write, with the counts and the worst pictures.

        `originals` is as for `lookup`, and `progress` as for `ingest`.
        """
        from sqlcbir.audit.pipeline import AuditOptions, run_audit
        from sqlcbir.drawing.audit_report import render_audit_notebook, save_audit_report
        from sqlcbir.search.filter import select_matching_ids

        if report is not None:
            check_report_path(os.fspath(report))
        require_collection(self._database)
        image_ids = select_matching_ids(self._database, table, where, params)
        options = AuditOptions(checks, image_ids, label, split, table, weights, video_frames, originals)
        result = run_audit(self._database, self._index, options, progress or ignore_progress)
        result.render_html = partial(render_audit_notebook, self._database)
        if report is not None:
            save_audit_report(self._database, result, os.fspath(report))
        return result

    def sheet(self, matches: SheetSource, path: str | os.PathLike[str] | None = None) -> Image.Image:
        """Return a contact sheet of `matches`: image ids, or the result of any method that lists images.

        If `path` is set, the sheet is also saved as PNG, JPEG or WebP.
        """
        from sqlcbir.drawing.contact_sheets import draw_results

        if path is not None:
            check_output_path(os.fspath(path), inputs=[])
        image = draw_results(self._database, matches)
        if path is not None:
            save_image(image, os.fspath(path))
        return image

    def vectors(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return the ascending ids (n,) of the images that have the channel `name`, and their vectors (n, d).

        Custom and `text` vectors have unit length, for cosine similarity. Other channels use the L1 distance, as
        does "blend", which has the built-in channels under the default weights.
        """
        return export_channel(self._database, normalize_channel_name(name))

    def missing_vectors(self, name: str) -> NDArray[np.int64]:
        """Return the ids of the images that lack the channel `name`, such as new or modified images."""
        return read_channel(self._database, normalize_channel_name(name)).missing_ids

    def set_vectors(self, name: str, ids: Iterable[int | str | os.PathLike[str]], array: ArrayLike) -> int:
        """Store embeddings as the custom channel `name`, which `weights` can then use, and return their count.

        `ids` has n image ids or stored paths, and `array` has shape (n, d). A later call adds or replaces rows. If any
        input is invalid, nothing is stored.
        """
        from sqlcbir.ingest.custom_vectors import set_vectors

        return set_vectors(self._database, normalize_channel_name(name), ids, array, OPTIONS)

    def drop_vectors(self, name: str) -> int:
        """Remove the custom or model channel `name` from every image, and return the count of images that had it."""
        from sqlcbir.ingest.custom_vectors import drop_vectors

        return drop_vectors(self._database, normalize_channel_name(name))

    def train(self, bins: int | None = None, size: int | None = None) -> CodebookInfo:
        """Retrain the VQ codebook with `bins` histogram bins and `size` codewords, and return a summary.

        Ingest retrains automatically, and reuses the `bins` and `size` that are set here.
        """
        require_collection(self._database)
        bins = None if bins is None else parse_integer(bins, "bins", 1)
        size = None if size is None else parse_integer(size, "the codebook's size", 1, codebook.MAX_CODEWORD_COUNT)
        ensure_collection(self._database)
        return codebook.train_and_store_codebook(self._database, bins, size)

    def info(self) -> CollectionInfo:
        """Return the format version, row counts, channels and linked tables of the database."""
        return read_collection_info(self._database)

    def _render_html(self, matches: Sequence[DrawableResult]) -> str:
        from sqlcbir.drawing.notebook import render_matches_html

        return render_matches_html(self._database, matches)
