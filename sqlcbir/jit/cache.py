"""The disk cache of compiled kernels, which replaces numba's.

numba's cache is not read unless it is writable, and it is invalidated by a source file's mtime, which a container image
may not preserve. Here each signature has one file, named by a hash of all that its machine code depends on, so
processes share no index. numba does not document the cache protocol, `_reduce`, `_rebuild` or `rtsys`.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir


@cache
def list_cache_directories() -> list[Path]:
    """Return the directories that are searched, in order. The second is used if the first is read-only."""
    fallback_directory = Path(user_cache_dir("sqlcbir", appauthor=False), "kernels")
    if numba.config.CACHE_DIR:
        directory = Path(numba.config.CACHE_DIR, "sqlcbir").absolute()
        return [directory] if _is_writable(directory) else [directory, fallback_directory]
    return [Path(__file__).parent / "__pycache__" / "kernels", fallback_directory]


@cache
def find_writable_directory() -> Path | None:
    """Return the directory in which compiled kernels are saved, or None if none can be created."""
    return next(filter(_is_writable, list_cache_directories()), None)


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def make_file_name(kernel_name: str, argument_types: tuple[object, ...]) -> str:
    """Return the name of the cache file for this CPU. `kernel_name` includes the digest of the kernel's code."""
    target = cpu_target.target_context.codegen().magic_tuple()  # The triple, the CPU's name and its features.
    key = argument_types, target, sys.version_info[:2], numba.__version__, np.__version__, numba.config.BOUNDSCHECK
    return f"{kernel_name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"


def load_compile_result(file_name: str) -> Any:
    """Return numba's `CompileResult` from the cache file `file_name`, or None if there is no intact one."""
    for directory in list_cache_directories():
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            if hashlib.sha256(payload := content[32:]).digest() == content[:32]:
                # numba's cache would load all of the compiler's registries here, which takes 0.3 s.
                rtsys.initialize(cpu_target.target_context)
                return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))
    return None


def save_compile_result(file_name: str, compile_result: Any) -> bool:
    """Write `compile_result` atomically, with a checksum. Return False if that failed, as on a full disk."""
    # Code that contains the address of a large global array is valid only in this process.
    if not (directory := find_writable_directory()) or compile_result.library.has_dynamic_globals:
        return False
    payload = numba.core.serialize.dumps(compile_result._reduce())
    temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary_path.replace(directory / file_name)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
        return False
    return True
