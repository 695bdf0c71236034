"""Compilation of kernels with numba, and invalidation of their disk cache."""

import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from sqlcbir.jit import IntrinsicReference, Kernel, intrinsics
from sqlcbir.jit.cache import (
    find_writable_directory,
    list_cache_directories,
    load_compile_result,
    make_file_name,
    save_compile_result,
)

_INTRINSICS_SOURCE = Path(intrinsics.__file__).read_bytes()


def make_dispatcher(kernel: Kernel) -> Any:
    """Return a numba dispatcher for a copy of `kernel.function` whose globals are resolved to numba objects."""
    function = kernel.function
    namespace = {name: _resolve_global(value) for name, value in _get_referenced_globals(function).items()}
    function_copy = FunctionType(
        function.__code__, {**namespace, "__name__": function.__module__}, None, function.__defaults__
    )
    # Constants and kernels from other files are compiled in too. With their digest in the name, stale code never runs
    # after an upgrade or an edit.
    function_copy.__qualname__ = f"{function.__qualname__}_{_compute_digest(kernel)}"
    dispatcher = numba.njit(no_cfunc_wrapper=True, **kernel.options)(function_copy)
    dispatcher._cache = _DispatcherCache(f"{function.__module__}:{function.__name__}", function_copy.__qualname__)
    return dispatcher


@dataclass
class _DispatcherCache:
    """The object that a numba dispatcher asks for compiled code before it compiles, and gives the result afterwards."""

    name: str  # "module:function"
    versioned_name: str
    cache_path = None  # numba reads this for its statistics.

    def load_overload(self, argument_types: tuple[object, ...], target_context: object) -> Any:
        file_name = make_file_name(self.versioned_name, argument_types)
        if compile_result := load_compile_result(file_name):
            return compile_result
        _log_compilation()
        if find_writable_directory():
            from sqlcbir.jit.manifest import make_signature
            from sqlcbir.jit.parallel import compile_queue

            compile_queue.claim(make_signature(self.name, argument_types))
        return load_compile_result(file_name)

    def save_overload(self, argument_types: tuple[object, ...], compile_result: object) -> None:
        if not save_compile_result(make_file_name(self.versioned_name, argument_types), compile_result):
            Kernel.is_disk_cache_available = False


@cache
def _log_compilation() -> None:
    """Log once why this run is slow."""
    logging.getLogger("sqlcbir").info(
        "Compiling code for this job. Later runs reuse it."
        if find_writable_directory()
        else f"Compiling, as every run will: {list_cache_directories()[0]} is read-only and lacks code for this CPU. "
        "Fill it with `sqlcbir compile`, or set NUMBA_CACHE_DIR to a writable directory."
    )


def _resolve_global(value: object) -> object:
    """Return the numba object for `value` if it is a kernel or an intrinsic, else `value`."""
    if isinstance(value, IntrinsicReference):
        return _build_intrinsic(value)
    return value.dispatcher if isinstance(value, Kernel) else value


@cache
def _build_intrinsic(intrinsic: IntrinsicReference) -> object:
    return getattr(intrinsics, intrinsic.name)(*intrinsic.constants)


def _walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and, recursively, the code of its nested comprehensions and functions."""
    yield code
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _walk_code_objects(nested_code)


def _list_referenced_names(function: Callable[..., object]) -> list[str]:
    return [name for code in _walk_code_objects(function.__code__) for name in code.co_names]


def _get_referenced_globals(function: Callable[..., object]) -> dict[str, object]:
    return {
        name: function.__globals__[name] for name in _list_referenced_names(function) if name in function.__globals__
    }


@cache
def _compute_digest(kernel: Kernel) -> str:
    """Return a hash of the options and bytecode of `kernel`, and of each value, kernel and intrinsic it references."""
    function = kernel.function
    parts: list[object] = [
        {name: sorted(value) if isinstance(value, set) else value} for name, value in kernel.options.items()
    ]
    for code in _walk_code_objects(function.__code__):
        parts += [code.co_code, code.co_names, [value for value in code.co_consts if not inspect.iscode(value)]]
    referenced_names = _list_referenced_names(function)
    parts += [
        function.__defaults__,
        *(_describe_value(value, referenced_names) for value in _get_referenced_globals(function).values()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _describe_value(value: Any, referenced_names: list[str]) -> object:
    """Return a representation of `value` whose `repr` is identical in every process.

    If `value` is a module, `referenced_names` are the attributes that the kernel may read from it.
    """
    if isinstance(value, Kernel):
        return _compute_digest(value)
    if isinstance(value, IntrinsicReference):
        return value, hashlib.sha256(_INTRINSICS_SOURCE).digest()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, ModuleType):
        is_project_module = value.__name__.startswith("sqlcbir.")
        return [
            _describe_value(getattr(value, name), [])
            for name in referenced_names
            if is_project_module and hasattr(value, name)
        ]
    if isinstance(value, tuple):
        return [_describe_value(item, referenced_names) for item in value]
    return (value.__qualname__, getattr(value, "_fields", ())) if callable(value) else value
