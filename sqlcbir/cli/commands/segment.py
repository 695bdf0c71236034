"""The `sqlcbir segment` command."""

import itertools
import os
from pathlib import Path

import click

from sqlcbir.cli.output import add_format_options, print_rows
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.drawing.regions import segment_image


@click.command("segment")
@click.argument("image", type=click.Path())
@click.option("--hs", type=float, help="Spatial bandwidth, in pixels of the 48-pixel thumbnail.  [default: 4]")
@click.option("--hr", type=float, help="Colour bandwidth, in CIELUV units.  [default: 16]")
@click.option("--kernel", metavar="K", help="epanechnikov or gaussian.  [default: epanechnikov]")
@click.option(
    "-o",
    "--out",
    "output_path",
    metavar="OUT.png",
    help="The output image.  [default: NAME-regions.png; none with --json, --csv]",
)
@add_format_options
def command(image: str, output_path: str | None, output_format: str, **parameters: float | str | None) -> None:
    """Draw an image's mean-shift regions beside it, and list the largest.

    With the default settings these are the clusters that ingest stores.
    """
    if output_path is None and output_format == "table":
        output_path = _find_unused_name(f"{Path(image).stem}-regions")
    if output_path:
        check_output_path(output_path, inputs=[image])
    region_rows, figure = segment_image(
        image, bool(output_path), {name: value for name, value in parameters.items() if value is not None}
    )
    print_rows(
        ("rank", "l", "u", "v", "share", "hex"),
        [(rank, *row) for rank, row in enumerate(region_rows, 1)],
        output_format,
    )
    if output_path and figure:
        save_image(figure, output_path)


def _find_unused_name(stem: str) -> str:
    """Return the first of `stem`.png, `stem`-2.png, ... that does not exist, so that no file is overwritten."""
    names = (f"{stem}.png" if number == 1 else f"{stem}-{number}.png" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
