"""Loads the JIT kernels before their first use. That takes a second, or half a minute if they must be compiled."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING

import sqlcbir
from datasette_sqlcbir.database import is_image_database, run_read
from datasette_sqlcbir.gallery.sort_index import read_sort_index
from datasette_sqlcbir.settings import PluginSettings, read_settings
from datasette_sqlcbir.web.request_context import RequestContext
from datasette_sqlcbir.web.uploads import run_in_decoder_pool
from sqlcbir.errors import CbirError, FeaturesError
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL, select_model_channels
from sqlcbir.scoring.text import encode_text_query
from sqlcbir.search.query.parsers import parse_text
from sqlcbir.search.stored_channels import list_stored_channels
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from datasette.app import Datasette


@cache
def start_warm_up() -> Future[None]:
    """Start loading every kernel on a background thread. Later calls return the same future."""
    return ThreadPoolExecutor(1, thread_name_prefix="sqlcbir-warm-up").submit(_load_kernels)


async def wait_for_kernels() -> None:
    """Start the kernel warm-up if necessary, and wait until it has finished."""
    # Shielded, so that a cancelled request does not cancel the warm-up for other requests.
    await asyncio.shield(asyncio.wrap_future(start_warm_up()))


async def warm_up_server(datasette: Datasette, settings: PluginSettings) -> None:
    """Load the required models, the kernels, and the search and sort indexes of every image database."""
    required_models = {name: setting for name, setting in settings.models.allowed.items() if setting != "auto"}
    for channel in select_model_channels(required_models):
        # The base class's errors include the directory, which the operator needs. The tag reads the weights.
        await asyncio.to_thread(getattr, ModelLoader.load(settings.models, channel), "tag")
    await wait_for_kernels()
    await warm_up_text_model(datasette)
    for datasette_db in datasette.databases.values():
        if await is_image_database(datasette_db):
            await run_read(datasette_db, _load_index)
            await run_read(datasette_db, partial(read_sort_index, datasette_db))


async def pre_encode_text(context: RequestContext, text: str) -> None:
    """Encode `text` into the encoder's cache, so that encoding occupies no SQL thread and no part of the time limit."""
    if TEXT_CHANNEL in await context.read(list_stored_channels):
        await run_in_decoder_pool(lambda: encode_text_query(parse_text(text), read_settings(context.datasette).models))


async def warm_up_text_model(datasette: Datasette) -> None:
    """Load the text encoder if a database has the text channel. Errors are ignored here; a search reports them."""
    for datasette_db in list(datasette.databases.values()):
        if await is_image_database(datasette_db) and TEXT_CHANNEL in await run_read(datasette_db, list_stored_channels):
            with suppress(CbirError):
                await run_in_decoder_pool(partial(encode_text_query, "a photo", read_settings(datasette).models))
            return


def _load_index(database: Database) -> None:
    if (image_id := database.fetch_value(load_query("datasette", "select_max_id"))) is not None:
        with suppress(FeaturesError):  # A search reports the corrupt row. The other pages still work.
            sqlcbir.Collection(database.connection, register=False).search(id=image_id)


def _load_kernels() -> None:
    from sqlcbir.jit.parallel import compile_all_kernels  # Deferred, because it imports numba.

    compile_all_kernels()
