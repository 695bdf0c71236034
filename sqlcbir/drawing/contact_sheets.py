"""Contact sheets of results. Stored images are drawn from their thumbnails; their files are never opened."""

import logging
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, islice
from operator import sub
from typing import SupportsIndex

import numpy as np
from PIL import Image

from sqlcbir.audit.results import AuditFinding
from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.dedup.lookup.results import FileLookupResult, LookupMatch
from sqlcbir.dedup.trash.results import SkippedFile, TrashedFile, TrashReport
from sqlcbir.drawing.captions import strip_common_directory
from sqlcbir.drawing.grid_layout import SheetTile, draw_contact_sheet, draw_grouped_sheet, render_text_image
from sqlcbir.errors import ImageError, OptionError
from sqlcbir.imaging.decode import decode_image
from sqlcbir.results import RecordFields, format_record_caption
from sqlcbir.search.executor import read_thumbnail_crop
from sqlcbir.search.query.options import COLOR, CROP, SKETCH, TEXT, UNLIKE_TEXT
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import ListedImage, Match
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_paths, read_thumbnail
from sqlcbir.store.linked_tables.records import read_records

# With more, a sheet would exceed the maximum height of a WebP image.
MAX_SHEET_IMAGES, _MAX_LOOKUP_PAIRS = 200, 60
_LOOKUP_IMAGE_SIZE = 360, 300
DrawableResult = Match | ListedImage | LookupMatch | Duplicate
type _ImageResult = DrawableResult | AuditFinding | TrashedFile | SkippedFile
# An image id, a result, a row with an "id", or any nesting of those.
type SheetSource = (
    SupportsIndex | _ImageResult | FileLookupResult | TrashReport | Mapping[str, object] | Iterable[SheetSource]
)
_logger = logging.getLogger("sqlcbir")


def format_captions(images: Sequence[_ImageResult]) -> list[str]:
    """Return a caption for each of `images`: its row's title and key, or its path without the common directory."""
    record_captions = [
        format_record_caption(image.table, image.key, image.title)
        if isinstance(image, RecordFields) and image.table
        else None
        for image in images
    ]
    file_paths = [image.path for image, caption in zip(images, record_captions, strict=True) if caption is None]
    path_captions = iter(strip_common_directory(file_paths))
    return [caption or next(path_captions) for caption in record_captions]


def format_match_title(match: DrawableResult) -> str:
    """Return the title of the tile for `match`: its kind, score, orientation and file status, its date, or "keeper"."""
    if isinstance(match, ListedImage):
        return match.taken_at or f"id {match.id}"
    if match.score is None:
        return "keeper"
    kind = "" if isinstance(match, Match) else f"{match.kind} "
    annotations = [match.orientation, getattr(match, "file_status", None)]
    return ", ".join(
        [f"{kind}{match.score:.3f}", *(annotation for annotation in annotations if annotation not in (None, "upright"))]
    )


def draw_matches(
    database: Database, matches: Sequence[DrawableResult], query_tiles: Sequence[SheetTile] = ()
) -> Image.Image:
    """Draw a contact sheet of `query_tiles` followed by `matches`."""
    return draw_contact_sheet([*query_tiles, *_make_match_tiles(database, matches)])


def draw_results(database: Database, results: object) -> Image.Image:
    """Draw a contact sheet of `results`, which is a `SheetSource`, limited to `MAX_SHEET_IMAGES` images."""
    items = list(islice(_flatten_results(results), MAX_SHEET_IMAGES + 1))
    if len(items) > MAX_SHEET_IMAGES:
        _logger.warning(f"The sheet shows the first {MAX_SHEET_IMAGES} images. Pass a slice to see others.")
        del items[MAX_SHEET_IMAGES:]
    ids = [item for item in items if isinstance(item, int)]
    paths = read_paths(database, ids)
    if unknown_ids := [image_id for image_id in ids if image_id not in paths]:
        raise OptionError(f"There is no image with id {unknown_ids[0]}.")
    records = read_records(database, ids)
    images = [
        replace(Match(item, paths[item], 1), **records.get_match_fields(item)) if isinstance(item, int) else item
        for item in items
    ]
    return draw_contact_sheet(
        [
            SheetTile(None if image.id is None else _load_thumbnail(database, image.id), _format_title(item), caption)
            for item, image, caption in zip(items, images, format_captions(images), strict=True)
        ]
    )


def _flatten_results(results: object) -> Iterator[int | _ImageResult]:
    """Yield the ids and the results for single images in `results`, which may be nested."""
    match results:
        case int() | np.integer() if not isinstance(results, bool):
            yield int(results)
        # pandas stores a column of ids as floats if one is missing, as that of an unreadable file is.
        case float() if results.is_integer():
            yield int(results)
        case float() if math.isnan(results):
            pass
        case AuditFinding(related_id=int(related_id)):
            yield results
            yield related_id
        case Match() | ListedImage() | LookupMatch() | Duplicate() | AuditFinding() | TrashedFile() | SkippedFile():
            yield results
        case FileLookupResult():
            yield from results.matches
        case TrashReport():
            yield from results.files
            yield from results.skipped
        case {"id": image_id}:
            yield from _flatten_results(image_id)
        case Iterable() if not isinstance(results, str | bytes | Mapping):
            for item in results:
                yield from _flatten_results(item)
        case _:
            raise OptionError(f"Expected image ids or results to draw, got {reprlib.repr(results)}.")


def _format_title(item: int | _ImageResult) -> str:
    match item:
        case int():
            return f"id {item}"
        case AuditFinding():
            return f"{item.check} {item.score:.2f}"
        case TrashedFile() | SkippedFile():
            return f"id {item.id}"
        case _:
            return format_match_title(item)


def _make_match_tiles(database: Database, matches: Sequence[DrawableResult]) -> list[SheetTile]:
    return [
        SheetTile(_load_thumbnail(database, match.id), format_match_title(match), caption)
        for match, caption in zip(matches, format_captions(matches), strict=True)
    ]


def draw_search(database: Database, request: SearchRequest, matches: Sequence[Match]) -> Image.Image:
    """Draw a contact sheet of the examples, text, sketch and colours in `request`, followed by `matches`.

    `find_matches` must have run `request`, which resolves its record keys to image ids.
    """
    crop, tiles = request[CROP], []
    for role, example in [("query", source) for source in request.positive_examples] + [
        ("unlike", source) for source in request.negative_examples
    ]:
        image: Image.Image | None
        if isinstance(example, str):
            image = decode_image(example, crop=crop).preview
        elif crop:
            jpeg, scaled_crop = read_thumbnail_crop(database, example, crop)
            image = decode_image(jpeg, crop=scaled_crop).preview
        else:
            image = _load_thumbnail(database, example)
        tiles.append(SheetTile(image, role, _format_query_caption(database, example), True))
        crop = None
    for role, text in ("words", request[TEXT]), ("unlike", request[UNLIKE_TEXT]):
        tiles += [SheetTile(render_text_image(text), role, "", True)] if text else []
    if (sketch := request[SKETCH]) is not None:
        tiles.append(SheetTile(decode_image(sketch).preview, "sketch", "", True))
    if colors := request[COLOR]:
        strip = Image.frombytes("RGB", (len(colors), 1), bytes(value for color in colors for value in color.rgb))
        names = ", ".join(color.name or color.hex for color in colors)
        tiles.append(SheetTile(strip.resize((192, 128), Image.Resampling.NEAREST), "colours", names, True))
    return draw_matches(database, matches, tiles)


def draw_groups(database: Database, groups: list[list[Duplicate]]) -> Image.Image:
    """Draw a contact sheet of the duplicate `groups`, limited to `MAX_SHEET_IMAGES` images."""
    members = [member for group in groups for member in group][:MAX_SHEET_IMAGES]
    captions = dict(zip((member.id for member in members), format_captions(members), strict=True))

    def make_tile(group_number: int, member: Duplicate) -> SheetTile:
        is_keeper = member.compared_with == member.id
        status = "KEEPER" if is_keeper else f"{'spare' if member.spare else 'kept'}: {member.match_description}"
        size_text = f", {member.width}x{member.height}" if member.width else ""
        return SheetTile(
            _load_thumbnail(database, member.id), f"{group_number}. {status}{size_text}", captions[member.id], is_keeper
        )

    remaining_counts = accumulate(map(len, groups), sub, initial=MAX_SHEET_IMAGES)
    displayed_groups = [
        group[:remaining_count]
        for group, remaining_count in zip(groups, remaining_counts, strict=False)
        if remaining_count > 0
    ]
    if displayed_groups != groups:
        _logger.info(f"The sheet shows the first {MAX_SHEET_IMAGES} images. Use --where to see others.")
    return draw_grouped_sheet(
        [
            [make_tile(group_number, member) for member in group]
            for group_number, group in enumerate(displayed_groups, 1)
        ],
        7,
        (256, 192),
    )


def draw_neighbors(database: Database, graph: Sequence[tuple[int, Sequence[Match]]]) -> Image.Image:
    """Draw a contact sheet of each image id in `graph`, followed by its neighbours."""
    groups = [
        [
            SheetTile(_load_thumbnail(database, image_id), "image", _format_query_caption(database, image_id), True),
            *_make_match_tiles(database, matches),
        ]
        for image_id, matches in graph
    ]
    return draw_grouped_sheet(groups, 6, (256, 192))


def draw_lookups(database: Database, results: list[FileLookupResult]) -> Image.Image:
    """Draw each query in `results` beside each of its matches, with the overlapping region outlined in both."""

    @lru_cache(maxsize=1)
    def load_query_image(query: str | int) -> Image.Image | None:
        try:
            return (
                _load_thumbnail(database, query)
                if isinstance(query, int)
                else decode_image(query, preview_side=_LOOKUP_IMAGE_SIZE[0]).preview
            )
        except ImageError:
            return None

    def make_tiles(result: FileLookupResult, match: LookupMatch | None) -> list[SheetTile]:
        caption = _format_query_caption(database, result.query)
        if match is None:
            return [
                SheetTile(load_query_image(result.query), "unreadable" if result.error else "not found", caption, True)
            ]
        title = f"{match.kind} {match.score:.2f}" + f", {match.orientation}" * (match.orientation != "upright")
        return [
            SheetTile(load_query_image(result.query), "query", caption, True, match.query_outline),
            SheetTile(_load_thumbnail(database, match.id), title, captions[match.id], False, match.outline),
        ]

    displayed_matches = [match for result in results for match in result.matches][:_MAX_LOOKUP_PAIRS]
    captions = dict(zip((match.id for match in displayed_matches), format_captions(displayed_matches), strict=True))
    pairs = [(result, match) for result in results for match in result.matches or [None]]
    if len(pairs) > _MAX_LOOKUP_PAIRS:
        _logger.info(f"The sheet shows the first {_MAX_LOOKUP_PAIRS} of {len(pairs):,} results.")
    return draw_grouped_sheet([make_tiles(*pair) for pair in pairs[:_MAX_LOOKUP_PAIRS]], 5, _LOOKUP_IMAGE_SIZE)


def _format_query_caption(database: Database, query: str | int) -> str:
    """Return the caption of `query`, which is a file path or a stored image's id."""
    if isinstance(query, str):
        return query
    if record := read_records(database, [query]).by_id.get(query):
        return record.caption
    return f"{read_paths(database, [query]).get(query, '')} (id {query})"


def _load_thumbnail(database: Database, image_id: int) -> Image.Image | None:
    thumbnail = read_thumbnail(database, image_id)
    return decode_image(thumbnail[0]).preview if thumbnail else None
