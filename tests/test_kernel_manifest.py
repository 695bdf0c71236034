"""Checks `sqlcbir/jit/manifest.json`. With SQLCBIR_WRITE_DOCS=1, the reference test writes it."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import sqlcbir
from sqlcbir.jit import Kernel
from sqlcbir.jit.compiler import _get_referenced_globals
from sqlcbir.jit.manifest import MANIFEST_PATH, make_signature, read_jobs


def record_workload(directory):
    directory.mkdir()
    command = [sys.executable, "-m", "tests.support.kernel_workload", directory]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def format_manifest(jobs):
    """Return `jobs` as JSON with one signature on each line."""
    blocks = [
        f"  {json.dumps(job)}: [\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in entries) + "\n  ]"
        for job, entries in jobs.items()
    ]
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def list_kernels():
    """Return the kernels in the modules that use the decorator. Other modules may need an extra."""
    names = [
        module.name
        for module in pkgutil.walk_packages(sqlcbir.__path__, "sqlcbir.")
        if "\n@kernel(" in Path(module.module_finder.find_spec(module.name).origin).read_text(encoding="utf-8")
    ]
    return {value for name in names for value in vars(import_module(name)).values() if isinstance(value, Kernel)}


def format_kernel_name(kernel):
    return f"{kernel.function.__module__}:{kernel.function.__name__}"


def test_manifest_is_a_reference_of_the_signatures_that_jobs_use(tmp_path):
    jobs = record_workload(tmp_path / "first")
    if os.environ.get("SQLCBIR_WRITE_DOCS"):  # A run that compiles does not record a kernel that another one loaded.
        MANIFEST_PATH.write_text(format_manifest(record_workload(tmp_path / "second")))
        read_jobs.cache_clear()
    listed_entries = [entry for entries in json.loads(MANIFEST_PATH.read_bytes()).values() for entry in entries]
    assert [entry for entries in jobs.values() for entry in entries if entry not in listed_entries] == []


def test_manifest_lists_every_kernel_that_no_kernel_calls():
    kernels = list_kernels()
    called_kernels = {
        value
        for kernel in kernels
        for value in _get_referenced_globals(kernel.function).values()
        if isinstance(value, Kernel)
    }
    listed_names = {signature.name for signatures in read_jobs().values() for signature in signatures}
    assert set(map(format_kernel_name, kernels - called_kernels)) - listed_names == set()
    assert listed_names <= set(map(format_kernel_name, kernels))


def test_manifest_signatures_round_trip_through_numba():
    kernels = {format_kernel_name(kernel): kernel for kernel in list_kernels()}
    for signatures in read_jobs().values():
        for signature in signatures:
            signature.compile()
            compiled_types = kernels[signature.name].dispatcher.signatures
            assert signature in [make_signature(signature.name, argument_types) for argument_types in compiled_types]
