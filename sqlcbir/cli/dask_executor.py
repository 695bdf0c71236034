"""Connect to a Dask scheduler for `ingest --scheduler`."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from sqlcbir.cli.output import print_stderr
from sqlcbir.errors import OptionError


@contextmanager
def open_dask_executor(address: str) -> Iterator[tuple[Executor, int]]:
    """Yield an executor for the scheduler at `address`, and the cluster's thread count. Dask's config supplies TLS."""
    try:
        import dask
        from distributed import Client
    except ImportError as error:
        raise OptionError("--scheduler needs Dask. Install it: pip install 'sqlcbir[cluster]'") from error
    if not address.strip():  # Dask would start a local cluster.
        raise OptionError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
    # Dask logs long tracebacks when the scheduler disconnects. Ingest reports that error in one line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address, set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise OptionError(
            f"Cannot use the scheduler at {address}: {error}. Check that `dask scheduler` runs there."
        ) from error
    # Tasks contain entire files by design, so Dask's large-graph warning does not apply.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        if not client.nthreads():
            print_stderr(f"Waiting for a worker. Start one with `dask worker {address}`.")
            client.wait_for_workers(1)
        yield client.get_executor(pure=False), sum(client.nthreads().values())
