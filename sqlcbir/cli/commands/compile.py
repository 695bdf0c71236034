"""The `sqlcbir compile` command."""

import click

from sqlcbir.errors import OptionError
from sqlcbir.jit import Kernel
from sqlcbir.jit.cache import find_writable_directory, list_cache_directories
from sqlcbir.jit.parallel import compile_all_kernels


@click.command("compile")
def command() -> None:
    """Compile the code of every job for this CPU, so that no later run has to.

    The cache is in NUMBA_CACHE_DIR if that is set, and is read even if it is read-only.
    """
    if directory := find_writable_directory():
        compile_all_kernels()
    if not (directory and Kernel.is_disk_cache_available):
        raise OptionError(
            f"Cannot save compiled code in {directory or list_cache_directories()[0]}. "
            "Set NUMBA_CACHE_DIR to a writable directory with 50 MB free."
        )
    click.echo(f"The compiled code is in {directory}.")
