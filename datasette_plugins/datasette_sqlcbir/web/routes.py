"""The route table, and the wrapper that checks permissions and converts errors to responses for every route."""

from __future__ import annotations  # Datasette inspects the signature of a route.

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from datasette import Forbidden, Request, Response
from datasette.utils import tilde_decode

from datasette_sqlcbir.auth.visibility import REQUIRED_TABLES, read_visibility
from datasette_sqlcbir.compat import get_cors_headers, is_allowed
from datasette_sqlcbir.views import audit, duplicates, gallery, image, lookup, original, search, search_page, trash
from datasette_sqlcbir.web.request_context import HttpError, RequestContext, get_http_status, make_json_response
from sqlcbir.errors import CbirError
from sqlcbir.store.schema import has_collection

if TYPE_CHECKING:
    from datasette.app import Datasette

View = Callable[[RequestContext], Awaitable[Response]]

_READ_METHODS = ("GET", "HEAD")
_ID_PATTERN = r"(?P<id>[0-9]{1,18})"  # Longer ids overflow SQLite's 64-bit integers.
_ROUTES: list[tuple[str, View, tuple[str, ...]]] = [
    ("/?", gallery.show_gallery, _READ_METHODS),
    ("/families", gallery.show_families, _READ_METHODS),
    (r"/folders\.json", gallery.get_directory_suggestions, _READ_METHODS),
    ("/search", search_page.show_search_page, _READ_METHODS),
    ("/results", search_page.show_results, _READ_METHODS),
    (r"/search\.json", search.search_images, (*_READ_METHODS, "POST")),
    (r"/features\.json", search.extract_upload_features, ("POST",)),
    (r"/lookup\.json", lookup.look_up_image, (*_READ_METHODS, "POST")),
    (f"/image/{_ID_PATTERN}", image.show_image, _READ_METHODS),
    (f"/original/{_ID_PATTERN}", original.serve_original, _READ_METHODS),
    (f"/large/{_ID_PATTERN}", original.serve_browser_compatible_image, _READ_METHODS),
    (f"/thumbnail/{_ID_PATTERN}", image.serve_thumbnail, _READ_METHODS),
    ("/thumbnail", image.serve_record_thumbnail, _READ_METHODS),
    ("/find", image.find_by_thumbnail, _READ_METHODS),
    ("/audit", audit.show_audit, _READ_METHODS),
    ("/duplicates", duplicates.show_duplicates, _READ_METHODS),
    (r"/spares\.txt", duplicates.export_spare_paths, _READ_METHODS),
    ("/choices", duplicates.store_choice, ("POST",)),
    ("/trash", trash.show_trash, _READ_METHODS),
    ("/trash/move", trash.move_spares, ("POST",)),
    ("/trash/restore", trash.restore_images, ("POST",)),
]


def get_routes() -> list[tuple[str, Any]]:
    """Return the URL patterns and their handlers, for the `register_routes` hook."""
    return [(f"^/-/cbir/(?P<database>[^/]+){path}$", _wrap_view(view, methods)) for path, view, methods in _ROUTES]


def _wrap_view(view: View, methods: tuple[str, ...]) -> Any:
    """Return a handler that authorizes the request, checks its method against `methods`, and calls `view`."""

    async def handle_request(datasette: Datasette, request: Request) -> Response:
        if request.method == "OPTIONS":  # A CORS preflight has no credentials, so it precedes authorization.
            return _make_preflight_response(datasette, request, methods)
        context = None
        try:
            context = await _authorize_request(datasette, request)
            if request.method not in methods:
                raise HttpError(405, f"This address takes {' or '.join(methods)}, not {request.method}.")
            return await view(context)
        except CbirError as error:
            status = get_http_status(error)
            if request.path.endswith(".json"):
                return make_json_response(datasette, request, {"error": str(error), "status": status}, status)
            if status == 403:
                raise Forbidden(str(error)) from None  # A login plugin can handle this exception.
            if context is None:  # Datasette 0.65 would log a traceback for a NotFound.
                template_vars = {"error": str(error), "status": status}
                html = await datasette.render_template("error.html", template_vars, request=request)
                return Response.html(html, status=status)
            return await context.render_page("error", status, error=str(error))

    return handle_request


def _make_preflight_response(datasette: Datasette, request: Request, methods: tuple[str, ...]) -> Response:
    headers, allowed_methods = get_cors_headers(datasette, request), ", ".join(methods)
    if headers:
        headers |= {
            "Access-Control-Allow-Methods": allowed_methods,
            "Access-Control-Allow-Headers": "Authorization, Content-Type",
        }
    return Response.text("", headers=headers | {"Allow": allowed_methods})


async def _authorize_request(datasette: Datasette, request: Request) -> RequestContext:
    """Return the request's context. Raise a 403 or 404 error unless the actor may view images in its database."""
    route = tilde_decode(request.url_vars["database"])
    datasette_db = next(
        (datasette_db for datasette_db in datasette.databases.values() if datasette_db.route == route), None
    )
    if datasette_db is None and await is_allowed(datasette, request.actor, "view-instance"):
        raise HttpError(404, f"There is no database called {route}.")
    if (
        datasette_db is None
        or (visibility := await read_visibility(datasette, request.actor, datasette_db.name)) is None
    ):
        raise HttpError(403, f"You need permission to view the tables {', '.join(REQUIRED_TABLES)}.")
    context = RequestContext(datasette, request, datasette_db, visibility)
    if not await context.read(has_collection):
        raise HttpError(404, f"{datasette_db.name} has no images. Add some with `sqlcbir ingest`.")
    return context
