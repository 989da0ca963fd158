"""Learning curves."""

import math
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sb3_delayed.experiments.results import Results


def plot_curves(ax: Axes, curves: pd.DataFrame, x_column: str, styles: dict[str, dict[str, Any]]) -> Axes:
    """
    Plot each method's mean return, with a band of one standard deviation over seeds.

    :param ax: the axes to plot on
    :param curves: the evaluations of one task under one delay
    :param x_column: ``"step"``, or ``"seconds"`` to put each evaluation at the seeds' mean training time
    :param styles: the line properties of each method
    """
    for method, rows in curves.groupby("method", sort=False):
        by_step = rows.groupby("step")
        x_values, mean, std = by_step[x_column].mean(), by_step["return"].mean(), by_step["return"].std()
        ax.plot(x_values, mean, marker="o" if len(x_values) == 1 else None, **styles[method])
        ax.fill_between(x_values, mean - std, mean + std, color=styles[method]["color"], alpha=0.12, linewidth=0)
    ax.set(xlabel="Steps" if x_column == "step" else "Training time (seconds)", ylabel="Return", xlim=(0, None))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    return ax


def make_curves_figure(results: Results, x_column: str) -> Figure:
    """
    Create a figure with one panel of learning curves per task and delay that has a finished run.

    :param results: the sweep's results
    :param x_column: ``"step"`` or ``"seconds"``; see ``plot_curves``
    """
    colors = mpl.colormaps["tab10"]
    other_methods = [method for method in results.planned["method"].unique() if method != results.reference]
    styles: dict[str, dict[str, Any]] = {}
    if results.reference:
        styles[results.reference] = {"color": "black", "linestyle": "--"}
    for i, method in enumerate(other_methods):
        styles[method] = {"color": colors(i % 10), "linestyle": ("-", ":", "-.")[i // 10 % 3]}

    panels = list(results.curves.groupby(["task", "delay"], sort=False))
    n_delays = results.curves["delay"].nunique()
    n_columns = n_delays if 1 < n_delays < len(panels) else math.ceil(math.sqrt(len(panels)))
    n_rows = math.ceil(len(panels) / n_columns)
    figure = Figure(figsize=(4.8 * n_columns + 2.2, 3.8 * n_rows), layout="constrained")
    for i, ((task, delay), curves) in enumerate(panels):
        ax = plot_curves(figure.add_subplot(n_rows, n_columns, i + 1), curves, x_column, styles)
        ax.set_title(f"{task}, delay {delay}", parse_math=False)
    plotted_methods = [method for method in styles if method in set(results.curves["method"])]
    handles = [Line2D([], [], **styles[method]) for method in plotted_methods]
    legend = figure.legend(handles, [" "] * len(plotted_methods), loc="outside right upper", frameon=False)
    for text, method in zip(legend.get_texts(), plotted_methods, strict=True):
        text.set(text=method, parse_math=False)  # legend() treats "_" and "$" in labels specially
    return figure
