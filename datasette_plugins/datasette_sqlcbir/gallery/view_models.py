"""The per-image view model that the templates render."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from datasette_sqlcbir.auth.visibility import Visibility
from datasette_sqlcbir.web.request_context import HttpError
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.images import read_statuses
from sqlcbir.store.linked_tables.records import TableRecord
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows
from sqlcbir.validation import parse_integer


class PaletteColor(NamedTuple):
    """A principal colour cluster: its sRGB hex code, its area fraction in [0, 1], and its CIELUV coordinates."""

    hex: str
    fraction: float
    lightness: float
    u: float
    v: float


class VideoViewModel(NamedTuple):
    """The video of a frame, with the frame's time. Times are in seconds."""

    id: int
    seconds: float
    duration: float
    still_image_id: int | None


@dataclass(frozen=True)
class ImageViewModel:
    """The data that pages display for one image. A frame has the `path`, `size` and `version` of its video."""

    id: int
    path: str  # The display path.
    width: int | None
    height: int | None
    size: int | None
    taken_at: str | None
    family: int | None
    version: str  # Changes with the image's content, so that browsers can cache its thumbnail.
    has_thumbnail: bool
    palette: list[PaletteColor]
    file_status: str | None
    record: TableRecord | None
    video: VideoViewModel | None = None

    @property
    def name(self) -> str:
        """The record's title or name, or else the file name."""
        if record := self.record:
            title = record.get_match_fields()["title"]
            return record.caption if title in (None, "") else str(title)
        return self.path.rpartition("/")[2]

    @property
    def label(self) -> str:
        """A unique label: the record's name, or else the display path."""
        return self.record.caption if self.record else self.path

    @property
    def selection_token(self) -> str:
        """The value that identifies this image and its content version in a form."""
        return f"{self.id}-{self.version}"

    @property
    def directory(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def remaining_fraction(self) -> float:
        """The fraction of the image that the palette does not cover."""
        return max(0, 1 - sum(color.fraction for color in self.palette))

    @property
    def aspect_ratio(self) -> float:
        return round(self.width / self.height, 3) if self.width and self.height else 1.5


def read_view_models(database: Database, visibility: Visibility, ids: Iterable[int]) -> list[ImageViewModel]:
    """Return the view models of `ids`, in that order. Omit the ids that have no row or are not visible."""
    records, excluded_ids = visibility.partition_ids(database, ids := list(ids))
    params = [json.dumps([image_id for image_id in ids if image_id not in excluded_ids])]
    palettes = defaultdict(list)
    for image_id, hex_color, *cluster_values in database.fetch_rows(load_query("datasette", "select_palettes"), params):
        # The value is written into style attributes, and the database may be untrusted.
        if is_hex_color(hex_color):
            palettes[image_id].append(PaletteColor(hex_color, *cluster_values))
    path_mapper = read_display_path_mapper(database)
    rows = database.fetch_rows(load_query("datasette", "select_view_models"), params)
    statuses = read_statuses(database, [image_id for image_id, *_ in rows])
    images = {
        image_id: ImageViewModel(
            image_id,
            path_mapper.to_display_path(str(path)),
            *columns,
            palettes[image_id],
            statuses.get(image_id),
            records.get(image_id),
        )  # type: ignore[call-arg]
        for image_id, path, *columns in rows
    }
    for image_id, path, size, version, *video_columns in fetch_compatible_rows(
        database, load_query("datasette_videos", "select_view_models"), (json.dumps(list(images)),)
    ):
        display_path, video = path_mapper.to_display_path(path), VideoViewModel(*video_columns)
        images[image_id] = replace(images[image_id], path=display_path, size=size, version=version, video=video)
    return [images[image_id] for image_id, *_ in rows]


def read_view_model(database: Database, visibility: Visibility, image_id: int) -> ImageViewModel:
    """Return the view model of `image_id`. Raise a 404 error if it does not exist or is not visible."""
    images = read_view_models(database, visibility, [image_id])
    if not images:
        raise HttpError(404, f"There is no image with the id {image_id}.")
    return images[0]


def resolve_selection_tokens(database: Database, visibility: Visibility, selection_tokens: list[str]) -> list[int]:
    """Return the id in each selection token. Raise a 409 error if an image has changed, as it may in a rebuild."""
    image_ids = [
        parse_integer(selection_token.partition("-")[0], "an image id", 0) for selection_token in selection_tokens
    ]
    if [image.selection_token for image in read_view_models(database, visibility, image_ids)] != selection_tokens:
        raise HttpError(409, "Nothing was changed, because an image on that page has since changed. Load it again.")
    return image_ids


def is_hex_color(value: object) -> bool:
    """Return True if `value` is a string of the form #rrggbb."""
    return isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value) is not None
