"""Kernels: functions that numba compiles. Importing numba takes half a second, so the first kernel call imports it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, cast


class Kernel:
    """A function that is compiled, or loaded from numba's cache, on its first call."""

    is_disk_cache_available = True
    """False once a kernel could not be cached on disk, so that other processes must compile it again."""

    def __init__(self, function: Callable[..., Any], options: dict[str, object]) -> None:
        self.function, self.options = function, options

    def __call__(self, *arguments: object) -> Any:
        return self.dispatcher(*arguments)

    @cached_property
    def dispatcher(self) -> Any:
        """numba's dispatcher for the function, created on first access."""
        from sqlcbir.jit.compiler import make_dispatcher

        return make_dispatcher(self)


def kernel[Function: Callable[..., Any]](allocates: bool = True, **options: object) -> Callable[[Function], Function]:
    """Return a decorator like `numba.njit(**options)`, but lazy, cached on disk, serial, and releasing the GIL.

    numba's `parallel=True` aborts the process when several threads call a kernel, as Datasette's threads do.
    `allocates=False` disables reference counting, for a kernel that allocates no array; it sets numba's undocumented
    `_nrt` option.
    """

    def make_kernel(function: Function) -> Function:
        return cast(Function, Kernel(function, {"nogil": True, "error_model": "numpy", "_nrt": allocates, **options}))

    return make_kernel


def get_dispatcher(kernel_function: Callable[..., object]) -> Callable[..., Any]:
    """Return numba's dispatcher for `kernel_function`. Calling it directly saves a Python call per invocation."""
    return cast(Callable[..., Any], cast(Kernel, kernel_function).dispatcher)


def get_entry_point(kernel_function: Callable[..., object]) -> Callable[..., Any]:
    """Return the compiled code of `kernel_function` for its first signature. The kernel must have been called.

    The result skips numba's type dispatch, which takes as long as a small kernel, and raises TypeError for other
    argument types. numba does not document `get_overload`.
    """
    numba_dispatcher = cast(Kernel, kernel_function).dispatcher
    return cast(Callable[..., Any], numba_dispatcher.get_overload(numba_dispatcher.signatures[0]))


class IntrinsicReference(NamedTuple):
    """A placeholder in a kernel's globals. At compile time it is replaced by `intrinsics.<name>(*constants)`."""

    name: str
    constants: tuple[int | str, ...]


def declare_intrinsic(name: str, *constants: int | str) -> Any:
    """Return a placeholder that kernels can call, for the intrinsic that `intrinsics.<name>(*constants)` builds."""
    return IntrinsicReference(name, constants)
