"""The `sqlcbir serve` command, which runs Datasette with the plugin on the loopback interface.

Datasette uses the standard library's SQLite, so nothing here may open the file through apsw.
"""

import asyncio
import errno
import re
import socket
import sqlite3
import webbrowser
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import click
import uvicorn
from datasette import Response
from datasette.app import Datasette
from datasette.utils import tilde_encode

from sqlcbir.cli.database_uri import IMMUTABLE_MODE, check_database_path, detect_read_mode, make_database_uri
from sqlcbir.cli.options import make_channel_flags, make_model_option
from sqlcbir.cli.output import print_stderr
from sqlcbir.cli.owner_auth import TOKEN_PARAMETER, AsgiApp, OwnerMiddleware, Receive, Scope, Send
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.models.checkpoints import identify_checkpoint, make_absolute
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.store.database import Database, make_database_error
from sqlcbir.store.schema import require_collection

HOST = "127.0.0.1"
DEFAULT_PORT = 8001
_LOOPBACK_HOST_PATTERN = re.compile(
    rb"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE
)  # A tunnel may change the port.
# Datasette's default of one second suits a public site. ORDER BY cbir_sim over a million rows takes several seconds.
SQL_TIME_LIMIT_MS = 30_000


@click.command("serve")
@click.argument("database_paths", metavar="DB...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="The port. 0 selects any free port.",
)
@click.option("--open", "open_browser", is_flag=True, help="Open the gallery in a browser.")
@make_channel_flags("Load the {0.name} model at startup, instead of at its first use.")
@make_model_option("Load the model in this directory.")
def command(
    database_paths: Sequence[Path], port: int, open_browser: bool, models: tuple[str, ...], **channel_flags: bool
) -> None:
    """Browse and search in a web browser, with Datasette."""
    enabled_channels: dict[str, bool | str] = {name: True for name, is_enabled in channel_flags.items() if is_enabled}
    serve_databases(
        database_paths,
        port,
        open_browser,
        **enabled_channels
        | {identify_checkpoint(directory).name: str(make_absolute(directory)) for directory in models},
    )


def serve_databases(
    database_paths: Sequence[Path], port: int = DEFAULT_PORT, open_browser: bool = False, **models: bool | str
) -> None:
    """Serve `database_paths` on `port` until SIGINT. `models` maps a channel name to True or a model directory."""
    modes = {str(path): _check_database(path) for path in database_paths}
    with _open_listener(port) as listener, suppress(KeyboardInterrupt):
        asyncio.run(_run_server(_make_datasette(modes, models), listener, open_browser))


def _check_database(path: Path) -> str:
    """Validate the database at `path`, and return the URI mode in which it can be read."""
    check_database_path(path)
    # Datasette inserts the path into a URI without escaping it, and would open or create a different file.
    if re.search(r"[?#]|%[0-9a-fA-F]{2}", str(path)):
        raise DatabaseError(f"Datasette cannot open {path}, which has a ?, # or % in it. Rename it.")
    try:
        mode = detect_read_mode(path, _connect_sqlite3)
        with closing(_connect_sqlite3(make_database_uri(path, mode))) as connection:
            require_collection(Database(connection))
    except sqlite3.Error as error:
        raise DatabaseError(f"Cannot serve {path}. {make_database_error(error)}") from error
    except DatabaseError as error:
        raise DatabaseError(f"Cannot serve {path}. {error}") from error
    return mode


def _connect_sqlite3(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, uri=True)
    connection.execute("PRAGMA trusted_schema = OFF")
    connection.execute("PRAGMA schema_version").fetchall()
    return connection


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise OptionError(
            f"Port {port} {reason}. Choose another with --port, or any free one with --port 0."
        ) from error
    # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _make_datasette(modes: dict[str, str], models: dict[str, bool | str]) -> Datasette:
    """Create the Datasette application. `modes` maps each database path to its URI mode."""
    plugin_settings = {"warm_up": True, "trusted_schema": "sqlcbir", "originals": True, "location": True}
    return Datasette(
        [path for path, mode in modes.items() if mode != IMMUTABLE_MODE],
        immutables=[path for path, mode in modes.items() if mode == IMMUTABLE_MODE],
        settings={"sql_time_limit_ms": SQL_TIME_LIMIT_MS},
        metadata={"plugins": {"sqlcbir": dict.fromkeys(MODEL_CHANNELS, "auto") | models | plugin_settings}},
    )


def _require_loopback_host(app: AsgiApp) -> AsgiApp:
    """Wrap the ASGI `app` so that it rejects a request whose `Host` header is not a loopback name.

    This prevents DNS rebinding: any website can resolve its own name to 127.0.0.1, and could then read the images.
    """

    async def guarded_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _LOOPBACK_HOST_PATTERN.fullmatch(dict(scope["headers"]).get(b"host", b"")):
            await app(scope, receive, send)
        else:
            message = f"sqlcbir serve answers only at {HOST} and localhost. To publish under a name, run datasette."
            await Response.text(message, status=403).asgi_send(send)

    return guarded_app


async def _run_server(datasette: Datasette, listener: socket.socket, open_browser: bool) -> None:
    print_stderr("Starting the server.")
    await datasette.invoke_startup()
    port = listener.getsockname()[1]
    base_url, app = f"http://{HOST}:{port}", OwnerMiddleware(datasette.app(), port)
    gallery_urls = [
        f"{base_url}/-/cbir/{tilde_encode(datasette_db.route)}"
        for datasette_db in datasette.databases.values()
        if datasette_db.path
    ]
    for gallery_url in gallery_urls:
        print_stderr(f"Serving {gallery_url}?{TOKEN_PARAMETER}={app.token}")
    print_stderr("The token in the address lets a browser move spare files to the trash. Press Ctrl-C to stop.")
    if open_browser:
        # Use a thread, because `webbrowser.open` blocks for a terminal browser.
        launch_url = f"{gallery_urls[0]}?{TOKEN_PARAMETER}={app.launch_token}"
        asyncio.get_running_loop().run_in_executor(None, webbrowser.open, launch_url)
    config = uvicorn.Config(_require_loopback_host(app), log_level="warning", lifespan="on")
    await uvicorn.Server(config).serve(sockets=[listener])
