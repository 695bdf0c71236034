"""Validation of option names, and of numbers and booleans, which arrive as text from SQL parameters and URLs."""

import inspect
import math
import reprlib
from collections.abc import Callable
from functools import wraps

from sqlcbir.errors import OptionError

MAX_INTEGER = 2**63 - 1  # The largest SQLite integer.


def parse_number(value: object, name: str, minimum: float, maximum: float = math.inf) -> float:
    """Return `value` as a finite float in [`minimum`, `maximum`], or raise an OptionError that mentions `name`."""
    try:
        number = float(value) if not isinstance(value, bytes) else math.nan  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise _make_range_error(value, name, "a number", minimum, maximum)
    return number


def parse_integer(value: object, name: str, minimum: int, maximum: int = MAX_INTEGER) -> int:
    """Return `value` as an integer in [`minimum`, `maximum`], or raise an OptionError that mentions `name`."""
    try:
        number = int(value) if isinstance(value, int | str) and "." not in str(value) else float(value)  # type: ignore[arg-type]
    except TypeError, ValueError:
        number = math.nan
    if not minimum <= number <= maximum or number % 1:
        raise _make_range_error(value, name, "a whole number", minimum, maximum)
    return int(number)


def parse_boolean(value: object, name: str) -> bool:
    """Return `value` (0, 1, false or true) as a bool, or raise an OptionError that mentions `name`."""
    text = str(value).strip().lower()
    if text not in ("0", "1", "0.0", "1.0", "false", "true"):
        raise OptionError(f"Expected 0 or 1 (false or true) for {name}, got {reprlib.repr(value)}.")
    return text in ("1", "1.0", "true")


def reject_unknown_keywords[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Make `function` raise OptionError for an unknown keyword, like the other interfaces, instead of TypeError."""
    parameters = inspect.signature(function).parameters.items()
    names = [name for name, parameter in parameters if name != "self" and parameter.kind != parameter.VAR_POSITIONAL]

    @wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if unknown_names := kwargs.keys() - names:
            raise OptionError(f"{function.__name__}() has no keyword {min(unknown_names)!r}. Use {', '.join(names)}.")
        return function(*args, **kwargs)

    return wrapper


def _make_range_error(value: object, name: str, expected: str, minimum: float, maximum: float) -> OptionError:
    if maximum < MAX_INTEGER:
        expected += f" from {minimum} to {maximum}"
    elif minimum > -MAX_INTEGER:
        expected += f" of at least {minimum}"
    return OptionError(f"Expected {expected} for {name}, got {reprlib.repr(value)}.")
