"""ASGI middleware that runs around every request, before Datasette's routing."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from datasette_sqlcbir.compat import Scope, exempt_from_csrf
from datasette_sqlcbir.database import reconnect_replaced_databases
from datasette_sqlcbir.hooks.request_state import reset_request_state
from datasette_sqlcbir.hooks.sql_functions import reset_caller_permissions
from datasette_sqlcbir.warmup import wait_for_kernels, warm_up_text_model

if TYPE_CHECKING:
    from datasette.app import Datasette

type Receive = Callable[[], Awaitable[dict[str, object]]]
type Send = Callable[[dict[str, object]], Awaitable[None]]
type AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

_FUNCTION_CALL_PATTERN = re.compile(rb"cbir_\w+[+\s]*\(", re.IGNORECASE)


def is_upload_route(scope: Scope) -> bool:
    """Return True for the upload routes. They accept POST but change no state, so they need no CSRF protection."""
    return re.search(r"/-/cbir/[^/]+/(search|features|lookup)\.json$", scope.get("path", "")) is not None


def requires_owner(scope: Scope) -> bool:
    """Return True for the routes that write. They accept only the owner's same-origin requests."""
    return re.search(r"/-/cbir/[^/]+/(choices|trash/move|trash/restore)$", scope.get("path", "")) is not None


def wrap_requests(datasette: Datasette, app: AsgiApp) -> AsgiApp:
    """Wrap the ASGI `app` to reconnect replaced databases, await the warm-up and reset per-request state."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        reconnect_replaced_databases(datasette)
        # Load the kernels before the time limit of a query that calls sqlcbir's functions starts.
        if _FUNCTION_CALL_PATTERN.search(query_string := unquote_to_bytes(scope.get("query_string") or b"")):
            await wait_for_kernels()
            if b"text" in query_string.lower():
                await warm_up_text_model(datasette)
        with reset_request_state(), reset_caller_permissions():
            await app(exempt_from_csrf(scope) if is_upload_route(scope) else scope, receive, send)

    return handle_request
