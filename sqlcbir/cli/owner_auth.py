"""Authenticate the owner of `sqlcbir serve`: the browser that opened the URL with the secret token.

The result is passed to the plugin in the ASGI scope. No Datasette setting, actor or request header can set it.

Browsers send a cookie to every port of a host, so another local server could replay it. A session therefore also has a
write key, which the plugin's `write_key.js` stores for this port alone. From its first use, every write needs it.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

type Scope = dict[str, Any]
type Message = dict[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]
type AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

OWNER_SCOPE_KEY = "sqlcbir.is_owner"
TOKEN_PARAMETER = "token"
_WRITE_KEY_PARAMETER = "write_key"


@dataclass
class _Session:
    cookie: bytes
    write_key: str
    requires_write_key: bool = False  # It stays false in a browser without JavaScript.


class OwnerMiddleware:
    """ASGI middleware that exchanges a token for a session, and sets `scope[OWNER_SCOPE_KEY]`.

    The `Host` header must have been validated already, because `Origin` is compared with it.
    """

    def __init__(self, app: AsgiApp, port: int) -> None:
        self._app = app
        self.token = secrets.token_urlsafe(24)
        # For `--open`. Other users can read a browser's command line, so this token is valid only once.
        self.launch_token = secrets.token_urlsafe(24)
        self._valid_tokens = {self.token, self.launch_token}
        # With one name, a server on another port would overwrite this server's cookie.
        self._cookie_name = f"sqlcbir_owner_{port}"
        self._sessions: list[_Session] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        token, query_string = _pop_parameter(scope["query_string"], TOKEN_PARAMETER)
        if self._redeem_token(token):
            location = quote(scope["path"]).encode() + b"?" + query_string
            return await self._start_session(send, location.removesuffix(b"?"))
        write_key, query_string = _pop_parameter(scope["query_string"], _WRITE_KEY_PARAMETER)
        is_owner = any(_authenticate_request(scope, session, write_key) for session in self._sessions)
        return await self._app(scope | {OWNER_SCOPE_KEY: is_owner, "query_string": query_string}, receive, send)

    def _redeem_token(self, token: str) -> bool:
        """Return True if `token` is valid. The launch token is invalidated by its first use."""
        is_valid = any(
            secrets.compare_digest(token.encode(), valid_token.encode()) for valid_token in self._valid_tokens
        )
        if is_valid and token != self.token:
            self._valid_tokens.remove(token)
        return is_valid

    async def _start_session(self, send: Send, location: bytes) -> None:
        """Send a redirect to `location` that sets a new cookie, and has the write key as its fragment."""
        session = _Session(f"{self._cookie_name}={secrets.token_urlsafe(24)}".encode(), secrets.token_urlsafe(24))
        self._sessions.append(session)
        headers = [
            (b"location", location + f"#{_WRITE_KEY_PARAMETER}={session.write_key}".encode()),
            # `Path` keeps the cookie out of ordinary requests to other servers on this host.
            (b"set-cookie", session.cookie + b"; Path=/-/cbir/; HttpOnly; SameSite=Strict"),
            (b"cache-control", b"no-store"),
        ]
        await send({"type": "http.response.start", "status": 303, "headers": headers})
        await send({"type": "http.response.body"})


def _pop_parameter(query_string: bytes, name: str) -> tuple[str, bytes]:
    """Return the value of the parameter `name`, or "", and `query_string` without it."""
    parameters = parse_qsl(query_string.decode("latin-1"), keep_blank_values=True)
    if not (value := dict(parameters).get(name, "")):
        return "", query_string
    return value, urlencode([parameter for parameter in parameters if parameter[0] != name]).encode()


def _authenticate_request(scope: Scope, session: _Session, write_key: str) -> bool:
    """Return True if the request belongs to `session`. A correct `write_key` becomes required for the session."""
    has_write_key = secrets.compare_digest(write_key.encode(), session.write_key.encode())
    session.requires_write_key |= has_write_key
    headers = dict(scope["headers"])
    # Not `http.cookies`, which discards the whole header if another application's cookie is malformed.
    cookies = headers.get(b"cookie", b"").split(b";")
    has_cookie = any(secrets.compare_digest(cookie.strip(), session.cookie) for cookie in cookies)
    # `SameSite` ignores the port, so a page on another local port also sends the cookie. `Origin` has the port.
    is_same_origin = headers.get(b"origin") == b"http://" + headers.get(b"host", b"")
    may_write = is_same_origin and (has_write_key or not session.requires_write_key)
    return has_cookie and (scope["method"] in ("GET", "HEAD") or may_write)
