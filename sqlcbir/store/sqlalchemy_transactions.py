"""Enlists writes in SQLAlchemy's transaction, which begins independently of the driver's."""

import logging
import sqlite3
import sys
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, finalize

if TYPE_CHECKING:
    from sqlcbir.store.database import Connection

# For each SQLAlchemy connection with writes that await its commit, the call that logs their loss.
_loss_warnings: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def is_session(candidate: object) -> bool:
    """Return True if `candidate` is a SQLAlchemy session. SQLAlchemy is not imported for this check."""
    orm = sys.modules.get("sqlalchemy.orm")
    return orm is not None and isinstance(candidate, orm.Session | orm.scoped_session)


def join_transaction(owner: object, driver_connection: Connection) -> None:
    """Make the `commit()` and `rollback()` of `owner` govern the next write, if either layer has a transaction.

    It does nothing unless `owner` is a SQLAlchemy session or connection. A session always has a transaction.
    """
    if (connection := _get_sqlalchemy_connection(owner)) is None:
        return
    if driver_connection.in_transaction:
        # With autocommit=False the driver always has one, which SQLAlchemy commits only if it has begun its own.
        if not connection.in_transaction():
            connection.begin()
    elif has_deferred_transaction(owner, driver_connection):
        event = sys.modules["sqlalchemy"].event
        driver_connection.execute("BEGIN IMMEDIATE")
        # `finalize` also runs at garbage collection and at exit, where SQLAlchemy rolls back without an event.
        _loss_warnings[connection] = finalize(connection, _warn_of_loss)
        for event_name, listener in ("commit", _on_commit), ("rollback", _on_rollback):
            if not event.contains(connection, event_name, listener):
                event.listen(connection, event_name, listener)


def has_deferred_transaction(owner: object, driver_connection: object) -> bool:
    """Return True if `owner` has a SQLAlchemy transaction, and the driver defers its BEGIN until the first write."""
    connection, legacy = _get_sqlalchemy_connection(owner), sqlite3.LEGACY_TRANSACTION_CONTROL
    return (
        connection is not None
        and connection.in_transaction()
        and getattr(driver_connection, "autocommit", legacy) == legacy
        and getattr(driver_connection, "isolation_level", None) is not None
    )


def _get_sqlalchemy_connection(owner: Any) -> Any:
    """Return the SQLAlchemy connection of `owner`, or None if `owner` is neither such a connection nor a session."""
    sqlalchemy = sys.modules.get("sqlalchemy")
    connection = owner.connection() if is_session(owner) else owner
    return connection if sqlalchemy and isinstance(connection, sqlalchemy.Connection) else None


def _on_commit(connection: object) -> None:
    if warning := _loss_warnings.pop(connection, None):
        warning.detach()


def _on_rollback(connection: object) -> None:
    """SQLAlchemy fires the same event for `rollback()` and for `close()`."""
    if warning := _loss_warnings.pop(connection, None):
        warning()


def _warn_of_loss() -> None:
    logging.getLogger("sqlcbir").warning(
        "SQLAlchemy rolled back a transaction with writes by sqlcbir. To store them, call commit() before close()."
    )
