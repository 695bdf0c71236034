"""Click options that several commands share."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict

import click

from sqlcbir.filesystem.paths import escape_file_name
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.query.methods import METHODS
from sqlcbir.search.query.options import KEY, METHOD, OPTIONS, PARAMS, QUERY, TABLE, WHERE, OptionKind, SearchOption

_ESCAPED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")

type _CommandFunction = Callable[..., Any]
type _CommandDecorator = Callable[[_CommandFunction], _CommandFunction]


class FilterArguments(TypedDict):
    """The values of --table, --where and --param."""

    table: str | None
    where: str
    params: dict[str, str]


def _parse_sql_params(
    context: click.Context, option: click.Parameter, pairs: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    """Map each parameter name in `pairs`, without its prefix, to its value.

    SQLite cannot bind a file name that is not valid UTF-8, so such a value is encoded as in `cbir_images.path`.
    """
    return {
        name.lstrip(":@$"): escape_file_name(value) if _ESCAPED_BYTE_PATTERN.search(value) else value
        for name, value in pairs
    }


def _join_conditions(context: click.Context, option: click.Parameter, conditions: tuple[str, ...]) -> str:
    """Combine the non-blank SQL `conditions` with AND."""
    clauses = [condition for condition in conditions if condition.strip()]
    # The newline ends a trailing SQL comment, which would otherwise include the closing parenthesis.
    return clauses[0] if len(clauses) == 1 else " AND ".join(f"({condition}\n)" for condition in clauses)


def _expand_windows_globs(context: click.Context, argument: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Expand globs and "~" in `paths` on Windows. On other systems, the shell does this."""
    if os.name != "nt":
        return paths
    # An existing path is taken literally, even if it contains glob characters.
    expansions = ([path] if os.path.lexists(path) else glob.glob(os.path.expanduser(path)) or [path] for path in paths)
    return tuple(path for expansion in expansions for path in expansion)


def make_paths_argument(name: str, metavar: str) -> _CommandDecorator:
    """Return a decorator that adds the variadic path argument `name`."""
    return click.argument(name, metavar=metavar, nargs=-1, callback=_expand_windows_globs)


def _join_lists(context: click.Context, option: click.Parameter, lists: tuple[str, ...]) -> str | None:
    return ",".join(lists) if lists else None


def _load_named_arrays(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Map the name of each NAME=FILE.npy in `pairs` to the array in that file."""
    arrays = {}
    for name, _, path in (pair.partition("=") for pair in pairs):
        from sqlcbir.cli.numpy_io import load_arrays  # Deferred, because it imports NumPy.

        if not path:
            raise click.BadParameter(f"Expected NAME=FILE.npy, got {name}.")
        with load_arrays(path) as loaded:
            arrays[name] = loaded.get("vectors", [])
    return arrays


def make_condition_option(name: str, help_text: str) -> _CommandDecorator:
    """Return a decorator that adds the flag `name`, which takes a repeatable SQL condition."""
    return make_search_option(replace(WHERE, name=name.lstrip("-"), help=help_text))


def make_search_option(option: SearchOption[Any]) -> _CommandDecorator:
    """Return a decorator that adds `option` as a flag. Its raw value, or None, is passed as `option.name`."""
    dashes = "-" if len(option.name) == 1 else "--"
    flags = ["-p", "--param"] if option.kind is OptionKind.PARAMS else [dashes + option.name.replace("_", "-")]
    settings: dict[str, Any] = {"metavar": option.metavar, "help": option.help, **_CLICK_SETTINGS_BY_KIND[option.kind]}
    if settings.get("multiple"):
        settings["help"] += " May be repeated."
    if isinstance(option.default, int | str) and option.default:
        settings |= {"default": option.default, "show_default": True}
    if option is METHOD:
        settings |= {"type": click.Choice(list(METHODS)), "metavar": None}
    return click.option(*flags, option.name, **settings)


def add_search_options(command: _CommandFunction) -> _CommandFunction:
    """Add every search option to `command`. The query images become its positional arguments."""
    for option in reversed(OPTIONS.values()):
        command = (make_paths_argument(option.name, option.metavar) if option is QUERY else make_search_option(option))(
            command
        )
    return command


def make_channel_flags(help_text: str) -> _CommandDecorator:
    """Return a decorator that adds a flag for each model channel. `{0}` in `help_text` is the `ModelChannel`."""

    def add_flags(command: _CommandFunction) -> _CommandFunction:
        for name, channel in reversed(MODEL_CHANNELS.items()):
            command = click.option(f"--{name}", is_flag=True, help=help_text.format(channel))(command)
        return command

    return add_flags


def make_model_option(
    help_text: str = "Use the model in this directory instead of the downloaded one.",
) -> _CommandDecorator:
    """Return a decorator that adds the repeatable --model option, which is passed as `models`."""
    return click.option("--model", "models", multiple=True, metavar="DIRECTORY", help=f"{help_text} May be repeated.")


_CLICK_SETTINGS_BY_KIND: dict[OptionKind, dict[str, Any]] = {
    OptionKind.VALUE: {},
    OptionKind.FLAG: {"is_flag": True},
    OptionKind.IDS: {"multiple": True, "type": int},
    OptionKind.KEYS: {"multiple": True},
    OptionKind.IMAGES: {"multiple": True},
    OptionKind.RAW_IMAGE: {},
    OptionKind.COMMA_SEPARATED: {"multiple": True, "callback": _join_lists},
    OptionKind.NAMED_ARRAYS: {"multiple": True, "callback": _load_named_arrays},
    OptionKind.CONDITION: {"multiple": True, "callback": _join_conditions},
    OptionKind.EXPRESSION: {},
    OptionKind.PARAMS: {"multiple": True, "type": (str, str), "callback": _parse_sql_params},
}
null_option = click.option(
    "-0", "--null", "null_terminated", is_flag=True, help="End each path with a NUL byte, for xargs -0."
)
video_frames_option = click.option("--video-frames", is_flag=True, help="Include the frames of videos.")
params_option = make_search_option(PARAMS)
table_option = make_search_option(TABLE)


def make_key_option(help_text: str) -> _CommandDecorator:
    """Return a decorator that adds the repeatable --key option."""
    return make_search_option(replace(KEY, help=help_text))
