"""Parses the settings under `plugins: sqlcbir:` in Datasette's configuration, and applies those of the models."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import expanduser
from typing import TYPE_CHECKING, Any, cast

import click

from sqlcbir.errors import ModelError, OptionError
from sqlcbir.models.loader import ModelEncoder, ModelLoader, TextModelEncoder
from sqlcbir.models.registry import MODEL_CHANNELS, TEXT_CHANNEL, ModelChannel

if TYPE_CHECKING:
    from datasette.app import Datasette

_BOOLEAN_STRINGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_EXPECTED_VALUES = dict.fromkeys(MODEL_CHANNELS, "auto, true, false or a directory") | {
    "warm_up": "true or false",
    "location": "true or false",
    "trusted_schema": "true, false or sqlcbir",
    "originals": "a list of directories",
}


class SettingError(OptionError, click.ClickException):
    """An invalid setting. As a ClickException, the `datasette` command prints it without a traceback."""

    def __init__(self, message: str) -> None:
        click.ClickException.__init__(self, message)


class RestrictedModelLoader(ModelLoader):
    """Loads only the models in `allowed`, which maps a channel name to a boolean, "auto" or a model directory.

    With "auto", a model loads on first use, and the site also works without it.
    """

    def __init__(self, allowed: Mapping[str, bool | str]) -> None:
        super().__init__(setting for setting in allowed.values() if isinstance(setting, str) and setting != "auto")
        self.allowed = allowed

    def is_available(self, channel: ModelChannel) -> bool:
        """Return True if uploads get `channel`. If its setting is "auto", this tries to load its model."""
        setting = self.allowed.get(channel.name)
        if setting == "auto":
            try:
                _ = super().load(channel).tag
            except ModelError:
                return False
        return bool(setting)

    def load(self, channel: ModelChannel, download: bool = False) -> ModelEncoder:
        if not self.allowed.get(name := channel.name):
            raise ModelError(
                f"This site does not run the {name} model on uploads and crops, so only whole stored images can be "
                f"compared on that channel. Its operator can allow that with the plugin's `{name}` setting, or run "
                f"`sqlcbir serve --{name}`."
            )
        with _redact_model_errors(channel):
            encoder = super().load(channel)
            _ = encoder.tag  # Computing the tag reads the weights, which may be corrupt.
            return encoder

    def load_text_encoder(self) -> TextModelEncoder:
        """Load the text encoder unless the `text` setting is false. It is cheap, so installing it is the opt-in."""
        if self.allowed.get(TEXT_CHANNEL.name) is False:
            raise ModelError("This site does not search by words. Its operator can change the plugin's `text` setting.")
        with _redact_model_errors(TEXT_CHANNEL):
            encoder = cast(TextModelEncoder, super().load(TEXT_CHANNEL))
            _ = encoder.text_tower_tag
            return encoder


@dataclass(frozen=True)
class PluginSettings:
    """The validated plugin settings."""

    models: RestrictedModelLoader
    """The model loader, configured by one setting per model channel."""
    warm_up: bool = False
    """Whether to load the kernels, the models and the search index at startup instead of on first use."""
    trusted_schema: bool | str = True
    """SQLite's pragma, for every connection. "sqlcbir" trusts a schema that calls only sqlcbir's functions."""
    originals: bool | list[str] = False
    """The directories whose files may be read, or True for all."""
    location: bool = False
    """Whether visitors may read coordinates, place names and people."""


def read_settings(datasette: Datasette) -> PluginSettings:
    """Return the plugin's settings. Raise SettingError if one is unknown or invalid."""
    raw_settings = datasette.plugin_config("sqlcbir")
    if raw_settings is None or _coerce_boolean(raw_settings) is True:  # `sqlcbir: true` selects the defaults.
        raw_settings = {}
    if not isinstance(raw_settings, dict):
        raise SettingError(f"Expected settings under plugins: sqlcbir:, such as `warm_up: true`, got {raw_settings!r}.")
    values = {name: _parse_setting(name, value) for name, value in raw_settings.items() if value is not None}
    models = RestrictedModelLoader({name: values.pop(name) for name in MODEL_CHANNELS if name in values})
    return PluginSettings(models, **values)


def _coerce_boolean(value: object) -> object:
    """Convert a string such as "yes", from the environment or quoted YAML, to a bool. Return others unchanged."""
    return _BOOLEAN_STRINGS.get(str(value).strip().lower(), value)


def _parse_setting(name: str, raw_value: object) -> Any:
    if name not in _EXPECTED_VALUES:
        raise SettingError(f"The sqlcbir plugin has no setting {name!r}. It has {', '.join(_EXPECTED_VALUES)}.")
    value = _coerce_boolean(raw_value)
    if isinstance(value, bool) or (name, value) == ("trusted_schema", "sqlcbir"):
        return value
    directories: list[Any] = value if name == "originals" and isinstance(value, list) else [value]
    if name in (*MODEL_CHANNELS, "originals") and all(
        isinstance(directory, str) and directory for directory in directories
    ):
        return (
            [expanduser(directory) for directory in directories] if name == "originals" else expanduser(directories[0])
        )
    raise SettingError(f"Expected {_EXPECTED_VALUES[name]} for the sqlcbir plugin's setting {name}, got {raw_value!r}.")


@contextmanager
def _redact_model_errors(channel: ModelChannel) -> Iterator[None]:
    """Log a ModelError, whose message may contain a server path, and raise a generic one instead."""
    try:
        yield
    except ModelError as error:
        logging.getLogger("sqlcbir").error("%s", error)
        raise ModelError(
            f"This site's {channel.name} model cannot be used. The server's log says why. To get the model, "
            f"run `pip install 'sqlcbir[{channel.name}]'` and `sqlcbir ingest DB --{channel.name}` on the server."
        ) from None
