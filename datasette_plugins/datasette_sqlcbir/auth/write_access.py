"""Authorizes writes, and runs them. Only the owner of `sqlcbir serve` stores choices and moves files."""

import asyncio
import os
from collections.abc import Callable
from contextlib import closing
from typing import Literal
from urllib.parse import parse_qs

from datasette import Response

from datasette_sqlcbir.compat import open_write_connection, sqlite3
from datasette_sqlcbir.web.request_context import HttpError, RequestContext
from datasette_sqlcbir.web.uploads import read_body
from sqlcbir.store.database import Database, make_database_error

type WriteAccess = Literal["allowed", "read_only_database", "not_owner", "not_serve"]

# Set by `sqlcbir.cli.owner_auth`, which the plugin may not import. It is absent under the `datasette` command.
_OWNER_SCOPE_KEY = "sqlcbir.is_owner"

DENIAL_MESSAGES: dict[WriteAccess, str] = {
    "read_only_database": "This page is read-only, because the database is.",
    "not_owner": (
        "This page is read-only. To make choices and use the trash, open the address that `sqlcbir serve` printed, "
        "including its token."
    ),
    "not_serve": (
        "This page is read-only. To make choices and use the trash, run `sqlcbir serve` on the computer that has "
        "the files, and open the address that it prints."
    ),
}
# A frame could trick the owner into pressing a button. A cached page would show outdated choices after Back.
_FORM_PAGE_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}


def get_write_access(context: RequestContext) -> WriteAccess:
    """Return "allowed" if the request may write, or else the reason for the denial."""
    path = os.path.realpath(context.datasette_db.path or "")
    # SQLite creates its journal in the database's directory.
    if not (context.datasette_db.is_mutable and os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)):
        return "read_only_database"
    if _OWNER_SCOPE_KEY not in context.request.scope:
        return "not_serve"
    return "allowed" if context.request.scope[_OWNER_SCOPE_KEY] else "not_owner"


async def read_owner_form(context: RequestContext) -> dict[str, list[str]]:
    """Return the fields of a posted form. Raise a 403 error unless the request may write."""
    if (access := get_write_access(context)) != "allowed":
        raise HttpError(403, f"Nothing was changed. {DENIAL_MESSAGES[access]}")
    return parse_qs((await read_body(context.request)).decode("latin-1"))


async def render_form_page(
    context: RequestContext, template: str, status: int = 200, **template_vars: object
) -> Response:
    """Render a page that has write forms if `may_write` is true, and shows `denial_message` otherwise."""
    access = get_write_access(context)
    html = await context.render_html(
        template, may_write=access == "allowed", denial_message=DENIAL_MESSAGES.get(access), **template_vars
    )
    return Response.html(html, status=status, headers=dict(_FORM_PAGE_HEADERS))


async def run_write[Result](context: RequestContext, writer: Callable[[Database], Result]) -> Result:
    """Run `writer` on a thread and a connection of its own. It starts its own transactions."""

    def run_writer() -> Result:
        try:
            connection = open_write_connection(context.datasette, context.datasette_db)
        except sqlite3.Error as error:
            raise make_database_error(error) from error
        with closing(connection):
            return writer(Database(connection))

    return await asyncio.to_thread(run_writer)
