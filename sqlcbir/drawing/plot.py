"""The figure of `sqlcbir evaluate --plot`."""

import io

from matplotlib.figure import Figure
from PIL import Image

from sqlcbir.search.evaluation import RECALL_LEVELS, RetrievalMetrics


def draw_evaluation_plot(curves: dict[str, RetrievalMetrics], sweeps: dict[str, dict[float, float]]) -> Image.Image:
    """Plot the precision-recall curve of each run in `curves`, and mAP against w for each method in `sweeps`."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    curve_axes, sweep_axes = figure.subplots(1, 2)
    colors = {}
    for name, quality in curves.items():
        (line,) = curve_axes.plot(RECALL_LEVELS, quality.precision_by_recall, label=f"{name} (mAP {quality.map:.3f})")
        colors[name] = line.get_color()
    curve_axes.set(title="Precision against recall", xlabel="recall", ylabel="precision")
    for method, sweep in sweeps.items():
        sweep_axes.plot(list(sweep), list(sweep.values()), marker="o", label=method, color=colors.get(method))
    sweep_axes.set(title="The sweep of w", xlabel="w, from structure (0) to colour (1)", ylabel="mAP")
    for axes in curve_axes, sweep_axes:
        axes.set(xlim=(0, 1), ylim=(0, 1))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    png = io.BytesIO()
    figure.savefig(png, dpi=110)
    return Image.open(png).convert("RGB")
