"""The `sqlcbir evaluate` command."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_condition_option, make_search_option, params_option, video_frames_option
from sqlcbir.cli.output import add_format_options, print_rows, print_stderr
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.errors import OptionError
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.query.methods import METHODS
from sqlcbir.search.query.options import CLUSTERS, METHOD, TABLE, WEIGHTS, K

if TYPE_CHECKING:
    from sqlcbir.collection import Collection
    from sqlcbir.search.evaluation import RetrievalMetrics

_SWEEP_WEIGHTS = [step / 10 for step in range(11)]


@click.command("evaluate")
@click.argument("database_path", metavar="DB")
@click.option("--label", metavar="SQL", help="An image's label, as an SQL expression. By default, its directory.")
@make_condition_option("--where", "The images to use as queries, such as a test set.")
@make_condition_option("--among", "The images that may be results, such as a training set.")
@params_option
@make_search_option(replace(TABLE, help="Use only this table's images. --label may then name its columns."))
@make_search_option(replace(K, help="The number of results for precision and recall."))
@click.option(
    "--method", "methods", type=click.Choice(list(METHODS)), multiple=True, help="By default, all. May be repeated."
)
@click.option("--weights", "weight_specs", metavar="W", multiple=True, help=f"{WEIGHTS.help} May be repeated.")
@make_search_option(CLUSTERS)
@video_frames_option
@click.option("--queries", type=int, default=1000, show_default=True, help="Sample at most this many queries.")
@click.option(
    "--plot", "plot_path", metavar="OUT.png", help="Plot precision against recall, and mAP for --weights from 0 to 1."
)
@add_format_options
def command(
    database_path: str,
    methods: tuple[str, ...],
    weight_specs: tuple[str, ...],
    plot_path: str | None,
    output_format: str,
    **options: Any,
) -> None:
    """Measure precision, recall and mAP on labelled photos.

    Each image is a query, and the others with its label are its relevant results. Repeat --weights to find the
    weights that suit your photos; without --method, they are tried on blend.
    """

    if plot_path:
        check_output_path(plot_path, inputs=[database_path])
        if not find_spec("matplotlib"):
            raise OptionError("--plot needs Matplotlib. Install it: pip install 'sqlcbir[plot]'")
    methods = methods or ((METHOD.default,) if weight_specs else tuple(METHODS))
    for option, is_set in (WEIGHTS, weight_specs), (CLUSTERS, options[CLUSTERS.name] is not None):
        if is_set and not any(option.name in METHODS[method].supported_options for method in methods):
            supporting_methods = " or ".join(
                name for name, method in METHODS.items() if option.name in method.supported_options
            )
            raise OptionError(
                f"The {methods[0]} method does not take {option.name}. "
                f"Leave it out, or use --method {supporting_methods}."
            )
    weighted_methods = [method for method in methods if WEIGHTS.name in METHODS[method].supported_options]
    runs = [
        (method, weights)
        for method in methods
        for weights in (weight_specs if weight_specs and method in weighted_methods else [None])
    ]
    with open_database(database_path) as connection:
        collection = sqlcbir.Collection(connection)
        if not weight_specs and METHOD.default in methods:
            insert_index, info = runs.index((METHOD.default, None)) + 1, collection.info()
            optional_channels = [*filter(info.get, MODEL_CHANNELS), *info["vectors"]]
            # Skip a channel that some images lack: it would be evaluated on a different image set than the other runs.
            runs[insert_index:insert_index] = [
                (METHOD.default, f"{name}=1") for name in optional_channels if not len(collection.missing_vectors(name))
            ]
        results = {run: _evaluate_method(collection, *run, options) for run in runs}
        rows = [
            (
                method,
                weights,
                "(all)" if metrics.label is None else metrics.label,
                metrics.queries,
                metrics.precision,
                metrics.recall,
                metrics.map,
            )
            for (method, weights), metrics_per_label in results.items()
            for metrics in metrics_per_label
        ]
        print_rows(["method", "weights", "label", "queries", "precision", "recall", "map"], rows, output_format)
        if plot_path:
            from sqlcbir.drawing.plot import draw_evaluation_plot

            sweeps = {
                method: {
                    weights: _evaluate_method(collection, method, weights, options)[0].map for weights in _SWEEP_WEIGHTS
                }
                for method in weighted_methods
            }
            curves = {" ".join(filter(None, run)): metrics_per_label[0] for run, metrics_per_label in results.items()}
            save_image(draw_evaluation_plot(curves, sweeps), plot_path)
            for method, sweep in sweeps.items():
                best_weight = max(sweep, key=sweep.__getitem__)
                print_stderr(f"In the sweep from 0 to 1, {method} ranks best at --weights {best_weight}.")


def _evaluate_method(
    collection: Collection, method: str, weights: str | float | None, options: dict[str, Any]
) -> list[RetrievalMetrics]:
    """Return the overall and per-label metrics of `method`. `clusters` is passed only if the method supports it."""
    clusters = options["clusters"] if CLUSTERS.name in METHODS[method].supported_options else None
    return collection.evaluate(**{**options, "clusters": clusters}, method=method, weights=weights)
