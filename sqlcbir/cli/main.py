"""The `sqlcbir` command group."""

import io
import logging
import sys
from importlib import import_module
from typing import Any

import click

from sqlcbir.cli.output import print_stderr
from sqlcbir.errors import CbirError

# Summaries by command name, which is also the module name. With these, `--help` imports no command module.
COMMAND_SUMMARIES = {
    "demo": "Draw sample images, ingest them, and search them.",
    "ingest": "Add photos to a database, and keep it up to date.",
    "remove": "Delete images from a database.",
    "search": "Rank the images by similarity to a query.",
    "list": "List the images that pass filters, with their metadata.",
    "lookup": "Check whether photos are already stored, in any form.",
    "duplicates": "List the copies, and which files can be deleted.",
    "trash": "List, restore or delete the files in the trash.",
    "audit": "Find bad images, leaks, outliers and wrong labels.",
    "neighbors": "List each image's nearest neighbours.",
    "sql": "Run SQL with the cbir_ functions.",
    "serve": "Browse and search in a web browser.",
    "publish": "Write a copy that does not reveal where your photos are.",
    "evaluate": "Measure precision, recall and mAP on labelled photos.",
    "vectors": "Import your own embeddings, or export any channel.",
    "segment": "Draw an image's mean-shift regions.",
    "train": "Retrain the codebook of the centroid method.",
    "compile": "Compile all code now, as for a container image.",
    "info": "Summarize the contents of a database.",
}


class _LazyCommandGroup(click.Group):
    """A group that imports only the invoked command, and prints an expected error as a single message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"sqlcbir.cli.commands.{cmd_name}").command if cmd_name in COMMAND_SUMMARIES else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently when a reader such as `head` closes the pipe.
        except (CbirError, OSError) as error:
            print_stderr(f"Error: {error}")
            sys.exit(1)


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


@click.group("sqlcbir", cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sqlcbir")
def main() -> None:
    """Search by image inside SQLite."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not cover every file name, as on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("sqlcbir")
    logger.handlers = [_StderrLogHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
