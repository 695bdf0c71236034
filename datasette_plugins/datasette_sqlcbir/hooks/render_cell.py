"""Renders paths and blobs as thumbnails and palettes in Datasette's tables and query results."""

import asyncio
import re
import sqlite3
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from datasette.utils import tilde_encode
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from datasette_sqlcbir.auth.location_guard import LOCATION_HINT, is_guarded
from datasette_sqlcbir.auth.visibility import REQUIRED_TABLES, read_visibility
from datasette_sqlcbir.database import build_collection_url, is_image_database, run_read
from datasette_sqlcbir.gallery.view_models import is_hex_color
from datasette_sqlcbir.hooks.cell_images import CellImageResolver, is_thumbnail
from datasette_sqlcbir.hooks.request_state import get_request_state
from datasette_sqlcbir.web.data_urls import make_data_url
from sqlcbir.descriptors.ops.luv import format_luv_as_hex
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import FeaturesError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import TableSource, is_url, serialize_key

if TYPE_CHECKING:
    from datasette.app import Datasette
    from datasette.database import Database as DatasetteDatabase

type ResultRow = sqlite3.Row | Mapping[str, object]
type CellTemplateVars = dict[str, Any]  # The variables of `cbir_cell.html`.

# Only for the hint in a masked cell. `LocationGuard` decides what is masked.
LOCATION_COLUMNS = frozenset({"latitude", "longitude", "altitude", "city", "state", "country"})
# A directory separator or a file suffix. Other text costs no query, unless its column is named `path`.
_PATH_PATTERN = re.compile(r"[/\\]|\.\w+$")
# Datasette's own rendering would run every plugin's template hooks for each cell.
_templates = Environment(loader=PackageLoader("datasette_sqlcbir"), autoescape=True, auto_reload=False)


async def _has_images(datasette_db: DatasetteDatabase) -> bool:
    has_images = get_request_state().has_images
    if datasette_db.name not in has_images:
        has_images[datasette_db.name] = await is_image_database(datasette_db)
    return has_images[datasette_db.name]


async def _get_resolver(datasette: Datasette, datasette_db: DatasetteDatabase) -> CellImageResolver | None:
    """Return the request's resolver for `datasette_db`, or None if the plugin's routes would deny the actor."""
    state = get_request_state()
    if datasette_db.name not in state.cell_resolvers:
        visibility = await read_visibility(datasette, state.actor, datasette_db.name)
        state.cell_resolvers[datasette_db.name] = CellImageResolver(datasette_db, visibility) if visibility else None
    return state.cell_resolvers[datasette_db.name]


async def render_masked_cell(datasette: Datasette, database: str) -> Markup | None:
    """Return the HTML for a NULL in one of `LOCATION_COLUMNS`, or None if no value of `database` is masked."""
    datasette_db = datasette.get_database(database)
    if not (await _has_images(datasette_db) and is_guarded(datasette, datasette_db)):
        return None
    return Markup('<em title="{}">private</em>').format(LOCATION_HINT)


async def render_cell_html(
    datasette: Datasette, database: str, table: str | None, row: ResultRow, column: str, value: bytes | str
) -> Markup | None:
    """Return the HTML for `value`, or None to leave the cell to Datasette's default rendering.

    For an actor who may not view the images, a cell shows only what `value` itself contains, and links to no page.
    """
    datasette_db, row_values = datasette.get_database(database), _convert_row_to_dict(row)
    if not await _has_images(datasette_db):
        return None
    resolver, cell = await _get_resolver(datasette, datasette_db), None
    sources = resolver.visibility.visible_sources if resolver else ()
    if source := next((source for source in sources if (source.table, source.column) == (table, column)), None):
        cell = _build_record_cell(datasette, datasette_db, source, row_values, value)
    renders_blobs = table is None or table in REQUIRED_TABLES
    if cell is None and (source or renders_blobs):
        if is_hex_color(value):
            link = resolver and build_collection_url(datasette, datasette_db, "search", color=value)
            cell = {"color": value, "link": link}
        elif isinstance(value, bytes):
            cell = await _build_blob_cell(datasette, datasette_db, resolver, row_values, value)
    if cell is None and resolver and isinstance(value, str) and (column == "path" or _PATH_PATTERN.search(value)):
        cell = await _build_path_cell(datasette, datasette_db, resolver, row_values if renders_blobs else {}, value)
    return (cell and Markup(_templates.get_template("cbir_cell.html").render(cell))) or None


def _convert_row_to_dict(row: ResultRow) -> dict[str, Any]:
    row_values = zip(row.keys(), row.values() if isinstance(row, Mapping) else row, strict=True)
    # Datasette expands a foreign key into a dict with its value and a label.
    return {name: value["value"] if isinstance(value, dict) else value for name, value in row_values}


def _build_record_cell(
    datasette: Datasette,
    datasette_db: DatasetteDatabase,
    source: TableSource,
    row_values: dict[str, Any],
    value: bytes | str,
) -> CellTemplateVars | None:
    """Build the cell of a linked table's image column. Its URLs use the record's key, so it needs no query."""
    key = tuple(row_values.get(name) for name in source.keys)
    if None in key or not value or (isinstance(value, str) and (is_url(value) or value.isspace())):
        return None
    build_url = partial(
        build_collection_url, datasette, datasette_db, table=source.table, column=source.column, key=serialize_key(key)
    )
    cell = {"image_url": build_url("thumbnail"), "link": build_url("search")}
    if isinstance(value, str):
        return cell | {"text": value}
    if not source.has_row_pages or any(isinstance(key_part, bytes) for key_part in key):
        return cell
    row_path = ",".join(tilde_encode(str(key_part)) for key_part in key)
    download_url = datasette.urls.row_blob(datasette_db.name, source.table, row_path, source.column)
    return cell | {"download": download_url, "size": len(value)}


def _build_image_cell(datasette: Datasette, datasette_db: DatasetteDatabase, image_id: int) -> CellTemplateVars:
    build_url = partial(build_collection_url, datasette, datasette_db)
    return {"image_url": build_url(f"thumbnail/{image_id}"), "link": build_url("search", id=image_id)}


async def _build_path_cell(
    datasette: Datasette,
    datasette_db: DatasetteDatabase,
    resolver: CellImageResolver,
    row_values: dict[str, Any],
    path: str,
) -> CellTemplateVars | None:
    """Build the cell of an image's `path`, with a thumbnail unless a blob in `row_values` shows the same image."""

    def build_cell(database: Database) -> CellTemplateVars | None:
        if (image_id := resolver.find_id_by_path(database, path)) is None:
            return None
        blobs = (row_value for row_value in row_values.values() if isinstance(row_value, bytes))
        is_shown = any(resolver.find_id_by_blob(database, row_blob, [image_id]) == image_id for row_blob in blobs)
        cell = {"text": path, "text_link": build_collection_url(datasette, datasette_db, f"image/{image_id}")}
        return cell if is_shown else cell | _build_image_cell(datasette, datasette_db, image_id)

    return await run_read(datasette_db, build_cell)


async def _build_blob_cell(
    datasette: Datasette,
    datasette_db: DatasetteDatabase,
    resolver: CellImageResolver | None,
    row_values: dict[str, Any],
    value: bytes,
) -> CellTemplateVars | None:
    """Build the cell of a features, thumbnail or image blob. Return None if `value` is not recognized."""
    cell: CellTemplateVars = {}
    if resolver:
        find_id = partial(resolver.find_id_by_blob, value=value, row_values=list(row_values.values()))
        if image_id := await run_read(datasette_db, find_id):
            cell = _build_image_cell(datasette, datasette_db, image_id)
    if blob.is_features(value):
        try:
            cell["palette"] = await asyncio.to_thread(_extract_palette, value)
        except FeaturesError:
            return None
    elif is_thumbnail(value):
        content_hash = compute_content_hash(value).hex()
        find_url = resolver and build_collection_url(
            datasette, datasette_db, "find", size=len(value), hash=content_hash
        )
        cell = {"image_url": make_data_url(value, "jpeg"), "link": cell.get("link", find_url)}
    return cell or None


def _extract_palette(features: bytes) -> list[tuple[str, float]]:
    """Return the hex colour and the area fraction of each colour cluster in the `features` blob."""
    clusters = blob.read_clusters(blob.validate_blob(features))
    return list(zip(format_luv_as_hex(clusters[:, :3]), clusters[:, 3].tolist(), strict=True))
