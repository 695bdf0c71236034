"""The context of an authorized request: database access, URL building and template rendering."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from datasette import Request, Response
from datasette.utils import tilde_encode

from datasette_sqlcbir.auth.visibility import Visibility
from datasette_sqlcbir.compat import get_cors_headers, is_allowed, sqlite3, sqlite_timelimit
from datasette_sqlcbir.database import build_collection_url, has_trashed_images, run_read
from sqlcbir.descriptors.channels.registry import CHANNELS
from sqlcbir.errors import CbirError, DatabaseError, OptionError
from sqlcbir.models.registry import MODEL_CHANNELS, TEXT_CHANNEL
from sqlcbir.search.stored_channels import list_stored_channels
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.records import TableRecord

if TYPE_CHECKING:
    from datasette.app import Datasette
    from datasette.database import Database as DatasetteDatabase

METADATA_FILTERS = ("match", "near", "camera", "rating", "place")
# The URL arguments that filter images. Links preserve them between pages.
FILTER_ARG_NAMES = (
    "folder",
    "in",
    "name",
    "taken_from",
    "taken_to",
    "family",
    "of",
    "table",
    "where",
    *METADATA_FILTERS,
)


class HttpError(CbirError):
    """An error with an explicit HTTP `status`. Other CbirErrors map to 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def make_json_response(
    datasette: Datasette, request: Request, body: Mapping[str, object], status: int = 200
) -> Response:
    """Return `body` as JSON, with an `ok` field and the CORS headers."""
    headers = get_cors_headers(datasette, request)
    # A record's key may be a blob.
    return Response.json({"ok": status == 200, **body}, status=status, headers=headers, default=bytes.hex)


def get_http_status(error: CbirError) -> int:
    """Return the HTTP status for `error`."""
    return error.status if isinstance(error, HttpError) else 400


@dataclass(frozen=True)
class RequestContext:
    """A request whose actor may view the collection."""

    datasette: Datasette
    request: Request
    datasette_db: DatasetteDatabase
    visibility: Visibility

    def get_arg(self, name: str) -> str:
        """Return the URL argument `name` without surrounding whitespace, or "" if it is absent."""
        return str(self.request.args.get(name, "")).strip()

    def get_arg_list(self, name: str) -> list[str]:
        """Return the values of the URL argument `name`, which may be repeated or comma-separated."""
        return [part for value in self.request.args.getlist(name) for part in value.split(",") if part.strip()]

    def list_unknown_args(self, known_names: Collection[str]) -> list[str]:
        """Return the names of the non-empty URL arguments that are not in `known_names`.

        A name with a leading underscore is reserved for Datasette and other plugins, such as one that takes a token.
        """
        args = self.request.args
        return [
            name for name in args if name not in known_names and not name.startswith("_") and any(args.getlist(name))
        ]

    def reject_unknown_args(self, *known_names: str) -> None:
        """Raise OptionError for a URL argument outside `known_names`. An ignored filter would widen the result."""
        if unknown_names := self.list_unknown_args(known_names):
            name, expected_names = unknown_names[0][:40], ", ".join(sorted(set(known_names)))
            hint = (
                " To filter by a column, give `where`, and `table` for one of yours." if "where" in known_names else ""
            )
            raise OptionError(f"Unknown argument {name!r}.{hint} This address takes {expected_names}.")

    @property
    def filter_args(self) -> dict[str, str]:
        """The request's filter arguments, unvalidated."""
        return {name: text for name in FILTER_ARG_NAMES if (text := self.request.args.get(name))}

    @property
    def pagination_args(self) -> dict[str, str]:
        """The request's arguments that select a page of a list."""
        return {name: text for name in ("after", "until", "page") if (text := self.request.args.get(name))}

    def build_url(self, page: str = "", /, **url_args: object) -> str:
        """Return the URL of `page` for this database, with `url_args` as its query string."""
        return build_collection_url(self.datasette, self.datasette_db, page, **url_args)

    def build_updated_url(self, page: str = "", /, **overrides: object) -> str:
        """Return the URL of `page` with this request's arguments, updated by `overrides`. None removes an argument."""
        current_args = {name: self.request.args.getlist(name) for name in self.request.args}
        return self.build_url(page, **current_args | overrides)

    def replace_args(self, /, **overrides: object) -> RequestContext:
        """Return a copy of this context whose URL arguments are updated by `overrides`."""
        scope = self.request.scope | {"query_string": self.build_updated_url(**overrides).partition("?")[2].encode()}
        return replace(self, request=Request(scope, self.request.receive))

    def build_record_url(self, record: TableRecord) -> str:
        """Return the URL of Datasette's row page for `record`, or of its filtered table if it has no row pages."""
        table_url = self.datasette.urls.table(self.datasette_db.name, record.source.table)
        if record.source.has_row_pages:
            return f"{table_url}/{','.join(tilde_encode(str(value)) for value in record.key)}"
        column_filters = {f"{name}__exact": value for name, value in zip(record.source.keys, record.key, strict=True)}
        return f"{table_url}?{urlencode(column_filters)}"

    async def may_run_sql(self) -> bool:
        """Return True if the actor may run custom SQL on this database."""
        return await is_allowed(self.datasette, self.request.actor, "execute-sql", self.datasette_db.name)

    async def read[Result](self, reader: Callable[[Database], Result], *, timed: bool = False) -> Result:
        """Run `reader` in a read snapshot. Set `timed` if it runs user-supplied SQL, to apply the time limit."""
        time_limit_ms = self.datasette.setting("sql_time_limit_ms")

        def run_in_snapshot(database: Database) -> Result:
            time_limit = sqlite_timelimit(database.connection, time_limit_ms) if timed else nullcontext()
            with database.snapshot(), time_limit:
                return reader(database)

        try:
            return await run_read(self.datasette_db, run_in_snapshot)
        except CbirError as error:
            if was_interrupted(error):
                message = f"The SQL filter took longer than the {time_limit_ms} ms that sql_time_limit_ms allows."
                raise DatabaseError(message) from error
            raise

    def render_json(self, body: Mapping[str, object]) -> Response:
        """Return `body` as a JSON response with status 200."""
        return make_json_response(self.datasette, self.request, body)

    async def render_page(self, template: str, status: int = 200, **template_vars: object) -> Response:
        """Return the result of `render_html` as a response with `status`."""
        return Response.html(await self.render_html(template, **template_vars), status=status)

    async def render_html(self, template: str, **template_vars: object) -> str:
        """Render `cbir_<template>.html` with `template_vars` and the variables that all pages use."""
        channel_colors = {channel.name: channel.display_color for channel in (*CHANNELS, *MODEL_CHANNELS.values())}
        template_vars = {"filters": self.filter_args, "filter_arg_names": FILTER_ARG_NAMES} | template_vars
        template_vars |= {"context": self, "database": self.datasette_db.name, "channel_colors": channel_colors}
        template_vars["has_text_channel"] = TEXT_CHANNEL in await self.read(list_stored_channels)
        template_vars["has_trash"] = await self.read(has_trashed_images)
        return str(await self.datasette.render_template(f"cbir_{template}.html", template_vars, request=self.request))


def was_interrupted(error: BaseException | None) -> bool:
    """Return True if `error` was caused by an SQLite interrupt, which is how the time limit ends a query."""
    while error is not None:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
            return True
        error = error.__cause__ or error.__context__
    return False
