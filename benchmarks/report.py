"""
Write the tables of the README and of docs/, and the README's picture, from the runs in results/.

    python -m benchmarks.report

A page holds a table between the lines ``<!-- table: NAME -->`` and ``<!-- end -->``. NAME is a key of ``TABLES``, or
the directory of a sweep.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import learning
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.plots import plot_curves
from sb3_delayed.experiments.results import Results, load_results
from sb3_delayed.experiments.statistics import compute_mean, estimate_relative_performance
from sb3_delayed.experiments.tables import format_estimate, make_tables

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: the tasks of the README, with their cases in ``benchmarks.learning``
HEADLINE_CASES = {"HalfCheetah": "half_cheetah", "Hopper": "hopper", "Reacher": "reacher"}
HEADLINE_STYLES = {
    "dense reward": {"color": "black", "linestyle": "--"},
    "one reward an episode, HC class": {"color": "C0"},
    "one reward an episode, SB3 class": {"color": "C3"},
}


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table whose first column holds labels, and the others numbers."""
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:]])


def load_sweep(name: str) -> Results:
    (results,) = load_results(OutputDirectory(RESULTS / name))
    return results


def load_learning_runs(case: str, arm: str) -> list[dict]:
    return [json.loads(path.read_text()) for path in sorted((RESULTS / "learning" / case / arm).glob("*.json"))]


def format_sweep(name: str) -> str:
    """Return each method's relative score for each task and delay. The reference's row has its own score."""
    results = load_sweep(name)
    (table,) = (table for table in make_tables(results) if table.title == "Returns")
    frame = pd.DataFrame(table.rows, columns=table.header)
    frame = frame[~frame["Seeds"].str.startswith("0/")]
    is_reference = frame["Method"] == results.reference
    frame = frame.assign(
        cell=frame["Relative"].mask(is_reference, frame["Mean"]),
        Method=frame["Method"].mask(is_reference, f"{results.reference}: the return"),
        column=frame["Task" if frame["Task"].nunique() > 1 else "Delay"],
    )
    columns, methods = list(frame["column"].unique()), frame["Method"].unique()
    cells = frame.pivot(index="Method", columns="column", values="cell").loc[methods, columns].fillna("")
    return format_table(["Method", *columns], cells.reset_index().to_numpy().tolist())


def format_headline() -> str:
    """Return the scores with one reward an episode, relative to the same algorithm on the dense reward."""
    sweep, rows = load_sweep("ppo_episode"), {name: [name] for name in ("HCSAC", "HCPPO", "PPO")}
    for task, case in HEADLINE_CASES.items():
        scores = {name: group["score"] for name, group in sweep.scores[sweep.scores["task"] == task].groupby("method")}
        for name, arm in (("HCSAC", "default"), ("Dense SAC", "dense")):
            scores[name] = [run["scores"]["training return"] for run in load_learning_runs(case, arm)]
        for name, row in rows.items():
            pair = ([np.array(scores[key]) + sweep.offsets[task]] for key in (name, f"Dense {name[-3:]}"))
            row.append(format_estimate(estimate_relative_performance(compute_mean, *pair), 2))
    return format_table(["", *HEADLINE_CASES], list(rows.values()))


def format_point_reach() -> str:
    """Return how often and how quickly each method reaches the target in its last evaluation."""
    lengths: dict[str, list[int]] = {}
    for path in sorted(RESULTS.glob("point_reach/*.json")):
        name = path.stem.partition("_")[0].replace("-SAC", " SAC").replace("-split", " split")
        lengths.setdefault(name, []).append(json.loads(path.read_text())["lengths"][-1])
    rows = []
    for name, values in lengths.items():
        reached = [value for value in values if value < 500]
        rows.append([name, f"{len(reached)} of {len(values)}", f"{np.median(reached):.0f}" if reached else ""])
    return format_table(["Method", "Seeds that end at the target", "Their median steps"], rows)


def format_gradient_variance() -> str:
    """Return each critic's statistics, averaged over training."""
    runs, rows = [json.loads(path.read_text()) for path in RESULTS.glob("gradient_variance/*.json")], []
    for name in ("HC-Singleton", "Q-RNN"):
        variances, norms = (
            np.array([np.mean(run[key][name]) for run in runs]) for key in ("variances", "squared_norms")
        )
        rows.append([name, *map(learning.format_summary, (variances, norms, variances / norms))])
    return format_table(["Critic", "Variance", "Squared norm of the mean", "Their ratio"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "headline": format_headline,
    "learning": lambda: learning.format_report(RESULTS / "learning"),
    "point_reach": format_point_reach,
    "gradient_variance": format_gradient_variance,
}


def insert_tables(text: str) -> str:
    """Return the text of a page, with each of its tables generated from results/."""

    def format_block(match: re.Match[str]) -> str:
        table = TABLES[match[1]]() if match[1] in TABLES else format_sweep(match[1])
        return f"<!-- table: {match[1]} -->\n\n{table}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", format_block, text, flags=re.S)


def make_headline_figure() -> Figure:
    """Return the learning curves behind ``format_headline``."""
    figure, (dense, redistributed, delayed) = Figure(figsize=(9.5, 5), layout="constrained"), HEADLINE_STYLES
    curves = load_sweep("ppo_episode").curves
    curves["method"] = curves["method"].map({"Dense PPO": dense, "HCPPO": redistributed, "PPO": delayed})
    for (task, case), (sac_ax, ppo_ax) in zip(HEADLINE_CASES.items(), figure.subplots(2, 3).T, strict=True):
        rows = [
            {"method": method, "step": (i + 1) * run["total_timesteps"] // learning.CURVE_POINTS, "return": value}
            for method, arm in ((dense, "dense"), (redistributed, "default"))
            for run in load_learning_runs(case, arm)
            for i, value in enumerate(run["curves"]["training return"])
        ]
        plot_curves(sac_ax, pd.DataFrame(rows), "step", HEADLINE_STYLES).set(title=f"{task}, SAC", xlabel="")
        plot_curves(ppo_ax, curves[curves["task"] == task], "step", HEADLINE_STYLES).set(title=f"{task}, PPO")
    handles = [ppo_ax.plot([], **style)[0] for style in HEADLINE_STYLES.values()]
    figure.legend(handles, HEADLINE_STYLES, loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(insert_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    make_headline_figure().savefig(ROOT / "docs/images/headline.png", dpi=100)
