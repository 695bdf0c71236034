"""The kernels that each job calls from Python, with their argument types, in order of first use.

`manifest.json` is written by `tests/test_kernel_manifest.py`. It only schedules compilation: a kernel that it lacks is
compiled on its first call.
"""

import json
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from numba import typeof, types

MANIFEST_PATH = Path(__file__).with_name("manifest.json")


class KernelSignature(NamedTuple):
    """One specialization of a kernel."""

    name: str  # "module:function"
    arguments: str  # The result of `encode_type` for the tuple of arguments, as JSON.

    def compile(self) -> None:
        """Load this specialization from the disk cache, or compile and save it."""
        module_name, function_name = self.name.split(":")
        dispatcher = getattr(import_module(module_name), function_name).dispatcher
        dispatcher.compile(tuple(map(_decode_type, json.loads(self.arguments))))


def make_signature(name: str, argument_types: tuple[Any, ...]) -> KernelSignature:
    """Return the signature of the kernel `name` with numba's `argument_types`."""
    return KernelSignature(name, json.dumps(list(map(encode_type, argument_types))))


@cache
def read_jobs() -> dict[str, list[KernelSignature]]:
    """Return the signatures by job name. Each signature is in the first job that uses it."""
    return {
        job: [KernelSignature(name, json.dumps(arguments)) for name, *arguments in entries]
        for job, entries in json.loads(MANIFEST_PATH.read_bytes()).items()
    }


def encode_type(numba_type: Any) -> object:
    """Return a tuple type as a list, an array type as text such as "uint8 2C readonly", and another type's name."""
    if isinstance(numba_type, types.BaseAnonymousTuple):
        return list(map(encode_type, numba_type))
    if isinstance(numba_type, types.Array):
        return f"{numba_type.dtype} {numba_type.ndim}{numba_type.layout}" + " readonly" * (not numba_type.mutable)
    return "bytes" if isinstance(numba_type, types.Bytes) else str(numba_type)


def _decode_type(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return types.BaseTuple.from_types(list(map(_decode_type, encoded)))
    if encoded == "bytes":
        return typeof(b"")  # An equal type may have another name, and the cache file's key includes the name.
    name, *array_fields = encoded.split()
    scalar_type = getattr(types, "boolean" if name == "bool" else name)
    if not array_fields:
        return scalar_type
    return types.Array(scalar_type, int(array_fields[0][:-1]), array_fields[0][-1], readonly=len(array_fields) > 1)
