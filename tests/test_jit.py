import os
import shutil
import stat
import subprocess
import sys

import pytest

from sqlcbir import jit
from sqlcbir.descriptors.serialization.blob import compute_checksum

CHECKSUM_SCRIPT = """
import logging
logging.basicConfig(level=logging.INFO, format="%(message)s")
from sqlcbir.jit import Kernel
from sqlcbir.jit.parallel import compile_queue
compile_queue.max_process_count = 0
from sqlcbir.descriptors.serialization.blob import compute_checksum, is_valid_blob
print(compute_checksum(bytes([0] * 8 + [1, 0, 0, 0] * 2)), is_valid_blob(b""), Kernel.is_disk_cache_available)
"""
# Simulates a read-only file system, on which even root cannot write.
READ_ONLY_CACHE_SCRIPT = """
import os
os.access = lambda path, mode: not mode & os.W_OK
"""
# Compiles the kernels of one job in this process and one child, and prints how many this process compiled itself.
PARALLEL_SCRIPT = """
import time
from numba.core import event
from sqlcbir.jit import parallel
from sqlcbir.jit.manifest import KernelSignature
job = [KernelSignature(f"sqlcbir_toy:add_{index}", '["int64"]') for index in range(6)]
parallel.compile_queue.jobs = [job]
parallel.compile_queue.max_process_count = 1
import sqlcbir_toy
with event.install_recorder("numba:compile") as recorder:
    sqlcbir_toy.add_0(1)
    while parallel.compile_queue._pending:
        time.sleep(0.05)
    print(sum(getattr(sqlcbir_toy, f"add_{index}")(1) for index in range(6)), len(recorder.buffer) // 2)
"""


def run_script(script, cache_directory, cpu_name=None, **options):
    """Run `script` in a new interpreter. Return the tokens of its stdout and its number of compilation messages."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "XDG_CACHE_HOME": str(cache_directory)}
    environment |= {"NUMBA_CPU_NAME": cpu_name} if cpu_name else {}
    # Garbage collection of numba's objects, also at exit, would take a third of the time.
    command = [sys.executable, "-c", f"import gc; gc.disable()\n{script}\ngc.freeze()"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, **options)
    return result.stdout.split(), result.stderr.count("Compiling")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The cache directory and the result of `CHECKSUM_SCRIPT`, which started with an empty cache."""
    directory = tmp_path_factory.mktemp("kernels")
    return directory, run_script(CHECKSUM_SCRIPT, directory, umask=0o022)


@pytest.fixture
def copied_cache(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "copy")


def test_compilation_is_logged_once_and_cached(first_run):
    cache_directory, result = first_run
    assert result == (["4", "False", "True"], 1)
    assert run_script(CHECKSUM_SCRIPT, cache_directory) == (["4", "False", "True"], 0)


def test_manifest_signature_loads_the_code_that_a_call_compiled(copied_cache):
    script = """
import logging
logging.basicConfig(level=logging.INFO)
from sqlcbir.jit.manifest import KernelSignature
KernelSignature("sqlcbir.descriptors.serialization.blob:compute_checksum", '["bytes"]').compile()
"""
    assert run_script(script, copied_cache) == ([], 0)


def test_kernels_run_without_writable_cache(tmp_path):
    assert run_script(READ_ONLY_CACHE_SCRIPT + CHECKSUM_SCRIPT, tmp_path) == (["4", "False", "False"], 1)
    assert not list(tmp_path.rglob("*.nbc"))


def test_read_only_cache_is_loaded_after_a_move(copied_cache):
    assert all(path.stat().st_mode & stat.S_IROTH for path in copied_cache.rglob("*.nbc"))
    assert run_script(READ_ONLY_CACHE_SCRIPT + CHECKSUM_SCRIPT, copied_cache) == (["4", "False", "True"], 0)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="needs the host's CPU as the default target")
def test_cache_of_another_cpu_is_not_loaded(copied_cache):
    assert run_script(CHECKSUM_SCRIPT, copied_cache, cpu_name="generic") == (["4", "False", "True"], 1)


def test_damaged_cache_file_is_compiled_again(copied_cache):
    for path in copied_cache.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:-100])
    assert run_script(CHECKSUM_SCRIPT, copied_cache) == (["4", "False", "True"], 1)


def test_child_process_compiles_the_rest_of_a_job(tmp_path):
    functions = "".join(f"@kernel()\ndef add_{index}(value):\n    return value + {index}\n" for index in range(6))
    (tmp_path / "sqlcbir_toy.py").write_text(f"from sqlcbir.jit import kernel\n{functions}")
    assert run_script(PARALLEL_SCRIPT, tmp_path / "cache", cwd=tmp_path, timeout=120)[0] == ["21", "1"]


DEPENDENCY_SOURCE = """
import numpy as np
from sqlcbir.jit import kernel
NUMBER, TABLE = 1, np.array([20])
@kernel()
def inner():
    return NUMBER + TABLE[0] + 300
"""


def test_dependency_change_invalidates_cached_kernel(tmp_path):
    (tmp_path / "outer.py").write_text("from other import inner, kernel\n@kernel()\ndef outer():\n    return inner()\n")
    script = "import sys; sys.dont_write_bytecode = True; import outer; print(outer.outer())"
    # The first run caches the original. Each later one changes a global, an array or the code of the original.
    for old, new, expected in ("", "", "321"), ("= 1,", "= 2,", "322"), ("20", "30", "331"), ("300", "400", "421"):
        (tmp_path / "other.py").write_text(DEPENDENCY_SOURCE.replace(old, new))
        assert run_script(script, tmp_path / "cache", cwd=tmp_path)[0] == [expected]


def test_no_module_imports_numba_before_a_kernel_is_called(tmp_path):
    script = """
import pkgutil, sys, sqlcbir
for module in pkgutil.walk_packages(sqlcbir.__path__, "sqlcbir."):
    if module.name == "sqlcbir.ingest.extraction.video":  # It needs an extra.
        continue
    if module.name.split(".")[1] in ("descriptors", "scoring", "matching", "search", "dedup", "ingest", "functions"):
        __import__(module.name)
print("numba" in sys.modules)
"""
    assert run_script(script, tmp_path)[0] == ["False"]


def test_entry_point_matches_kernel_and_rejects_other_types():
    """`get_entry_point` depends on numba's undocumented `get_overload`."""
    expected = compute_checksum(bytes(range(16)))
    assert jit.get_entry_point(compute_checksum)(bytes(range(16))) == expected
    with pytest.raises(TypeError):
        jit.get_entry_point(compute_checksum)("text")
