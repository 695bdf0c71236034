"""Times the first commands after an install against another checkout, and a start on a read-only cache.

python -m benchmarks.startup DATA CHECKOUT [--rounds N]

The read-only cache is a bind mount in a private namespace, which needs Linux's `unshare`.
"""

import os
import shlex
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
from PIL import Image

from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    print_comparison,
    print_heading,
    run_command,
    time_call,
    time_interleaved,
)

CURRENT_CHECKOUT = Path(__file__).parent.parent


def build_commands(checkout, photo_directory, work_directory):
    """Return the commands by name, with a cache and a database in `work_directory`."""
    with Image.open(min(photo_directory.iterdir())) as image:
        image.crop((20, 20, image.width - 60, image.height - 40)).save(query := work_directory / "query.jpg")
    paths = os.pathsep.join([str(checkout), str(checkout / "datasette_plugins")])
    environment = f"PYTHONPATH={paths}", f"NUMBA_CACHE_DIR={work_directory / 'cache'}"
    arguments = {"ingest": photo_directory, "search": query, "lookup": query}
    return {
        name: ("env", *environment, sys.executable, "-Pm", "sqlcbir", name, work_directory / "photos.db", argument)
        for name, argument in arguments.items()
    }


def report_read_only_start(search_command, cache_directory):
    mount_command = shlex.join(["mount", "--bind", "-o", "ro", str(cache_directory), str(cache_directory)])
    scripts = {"read-only": f'{mount_command} && exec "$@"', "writable": 'exec "$@"'}
    operations = {
        name: partial(run_command, "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *search_command)
        for name, script in scripts.items()
    }
    read_only_seconds, writable_seconds = time_interleaved(operations, 7).values()
    print_comparison("`search`, read-only cache", read_only_seconds, "writable", writable_seconds, max_time_ratio=1.1)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--rounds", "round_count", default=3)
def main(data, other, round_count):
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        for round_index in range(round_count):
            for checkout in other, CURRENT_CHECKOUT:
                (work_directory := Path(directory, f"{checkout.name}-{round_index}")).mkdir()
                commands = build_commands(checkout, data / "wang/beach", work_directory)
                for state in "first", "second":
                    for name, command in commands.items():
                        timings = seconds.setdefault(f"the {state} `{name}`", {other: [], CURRENT_CHECKOUT: []})
                        timings[checkout].append(time_call(partial(run_command, *command)))
        print_heading("Whole commands on 100 photos, from an empty cache", *COMPARISON_COLUMNS)
        for label, timings in seconds.items():
            other_seconds, current_seconds = map(statistics.median, timings.values())
            print_comparison(label, current_seconds, other.name, other_seconds)
        report_read_only_start(commands["search"], work_directory / "cache")


if __name__ == "__main__":
    main()
