"""The state of the current request, for the hooks and SQL functions to which Datasette passes no request."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from datasette_sqlcbir.compat import Actor

if TYPE_CHECKING:
    from datasette_sqlcbir.hooks.cell_images import CellImageResolver


@dataclass
class RequestState:
    """Shared by a request's task and by the SQL threads that run its queries."""

    actor: Actor = None
    has_images: dict[str, bool] = field(default_factory=dict)
    """By database name. Like `cell_resolvers`, it avoids a query for each cell."""
    cell_resolvers: dict[str, CellImageResolver | None] = field(default_factory=dict)
    """By database name. A value is None if the actor may view none of that database's images."""
    function_with_null_operand: str | None = None
    """The name of a scoring function that returned NULL because one of its two operands was NULL."""


_request_state: ContextVar[RequestState] = ContextVar("request_state")


def reset_request_state() -> AbstractContextManager[object]:
    """Return a context manager that gives the enclosed request a new state."""
    return _request_state.set(RequestState())


def get_request_state() -> RequestState:
    """Return the state of the current request. Outside a request, return a new one, whose actor is anonymous."""
    return _request_state.get(None) or RequestState()
