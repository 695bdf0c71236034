"""The `sqlcbir vectors` command."""

import os
import tempfile
from pathlib import Path

import click
import numpy as np

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.numpy_io import load_arrays
from sqlcbir.cli.output import add_format_options, print_rows, print_stderr
from sqlcbir.errors import OptionError
from sqlcbir.ingest.custom_vectors import compute_digests, resolve_exported_ids
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_local_paths
from sqlcbir.store.images import read_paths
from sqlcbir.store.schema import require_collection

_EXPORT_ARRAY_NAMES = {"ids", "paths", "vectors", "channel"}


@click.command("vectors")
@click.argument("database_path", metavar="DB")
@click.argument("name")
@click.option(
    "--export", "export_path", metavar="FILE.npz", help="Save the channel as `ids`, `paths`, `digests` and `vectors`."
)
@click.option(
    "--import", "import_path", metavar="FILE.npz", help="Store `vectors` for the images in `ids`, `paths` or both."
)
@click.option("--drop", is_flag=True, help="Remove the channel from every image.")
@click.option("--missing", is_flag=True, help="List the images that lack the channel.")
@add_format_options
def command(
    database_path: str,
    name: str,
    export_path: str | None,
    import_path: str | None,
    drop: bool,
    missing: bool,
    output_format: str,
) -> None:
    """Store your own embeddings as the channel NAME, or export any channel.

    The name blend exports the features of the default similarity, weighted, for the L1 distance.
    """
    if sum(map(bool, (export_path, import_path, drop, missing))) != 1:
        raise click.UsageError("Give one of --export, --import, --drop and --missing.")
    with open_database(database_path, write=bool(import_path or drop)) as connection:
        collection = sqlcbir.Collection(connection)
        if export_path:
            _export_vectors(collection, Database(connection), name, export_path)
        elif import_path:
            _import_vectors(collection, Database(connection), name, import_path)
        elif drop:
            print_stderr(f"Dropped {name} from {collection.drop_vectors(name):,} images.")
        else:
            database, ids = Database(connection), collection.missing_vectors(name).tolist()
            print_rows(
                ["id", "path"],
                sorted((read_paths(database, ids) | read_local_paths(database, ids)).items()),
                output_format,
            )


def _export_vectors(collection: sqlcbir.Collection, database: Database, name: str, export_path: str) -> None:
    """Save the channel `name`, with the ids, paths and digests of its images, to the .npz file `export_path`."""
    if Path(export_path).suffix.lower() != ".npz":
        raise OptionError(f"Cannot tell what to save {export_path} as. End its name with .npz.")
    if not Path(export_path).absolute().parent.is_dir():
        raise OptionError(f"There is no directory {Path(export_path).parent} for the export. Create it first.")
    # Embeddings can take days to compute, so only an earlier export of this channel is replaced.
    if os.path.exists(export_path) and os.path.getsize(export_path):
        with load_arrays(export_path) as existing_arrays:
            if set(existing_arrays) - {"digests"} != _EXPORT_ARRAY_NAMES or str(existing_arrays["channel"]) != name:
                raise OptionError(
                    f"{export_path} exists and is not an export of {name}. Choose another name, or delete it."
                )
    with database.snapshot():
        ids, vectors = collection.vectors(name)
        paths, digests = read_paths(database, ids.tolist()), compute_digests(database, ids.tolist())
    # Write to a temporary file and rename it, so that a failure leaves an earlier export intact.
    with tempfile.TemporaryDirectory(dir=Path(export_path).absolute().parent) as temporary_directory:
        temporary_path, path_array = (
            Path(temporary_directory, "export.npz"),
            np.array([paths[image_id] for image_id in ids.tolist()], str),
        )
        np.savez(temporary_path, ids=ids, paths=path_array, digests=digests, vectors=vectors, channel=name)
        temporary_path.replace(export_path)
    print_stderr(f"Saved {len(ids):,} vectors of {vectors.shape[1]:,} values in {export_path}")


def _import_vectors(collection: sqlcbir.Collection, database: Database, name: str, import_path: str) -> None:
    """Store the vectors in `import_path` as the channel `name`. The file identifies images by id, path or both."""
    with load_arrays(import_path) as arrays:
        if "vectors" not in arrays or not {"ids", "paths"} & set(arrays):
            raise OptionError(
                f"{import_path} holds {', '.join(arrays) or 'nothing'}. "
                "Save it as numpy.savez(file, ids=…, vectors=…), or with paths in place of ids."
            )
        vectors = arrays["vectors"]
        if "ids" in arrays and "paths" in arrays:
            with database.snapshot():
                require_collection(database)
                images = resolve_exported_ids(database, arrays["ids"], arrays["paths"], arrays.get("digests"))
        else:
            images = arrays["paths" if "paths" in arrays else "ids"]
    stored_count = collection.set_vectors(name, images, vectors)
    missing_count = len(collection.missing_vectors(name))
    print_stderr(
        f"Stored {stored_count:,} vectors as {name}."
        + f" Images without one: {missing_count:,}; --missing lists them." * bool(missing_count)
    )
