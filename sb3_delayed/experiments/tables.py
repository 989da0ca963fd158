"""The report's tables, as rows of plain text."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np

from sb3_delayed.experiments.results import Results
from sb3_delayed.experiments.statistics import (
    Estimate,
    Statistic,
    bootstrap_estimate,
    compute_iqm,
    compute_mean,
    estimate_relative_performance,
    find_threshold_step,
)

MISSING = "n/a"
THRESHOLD = 0.8  # the fraction of the reference's score in the table of steps
MAX_WARNING_LENGTH = 200


@dataclass(frozen=True)
class Table:
    """
    A table of formatted strings.

    :param title: the heading
    :param caption: the text that explains the columns
    :param header: the column names
    :param rows: the cells of each row
    :param n_labels: the number of leading label columns; the remaining columns are numeric
    """

    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    n_labels: int


def format_estimate(result: Estimate, decimals: int | None = None) -> str:
    """Format an estimate and its interval, by default with at least three significant digits."""
    if decimals is None:
        decimals = max(0, 2 - math.floor(math.log10(max(map(abs, result.interval or [result.value])) or 1)))
    value, *bounds = (f"{number:z.{decimals}f}" for number in (result.value, *(result.interval or ())))
    return f"{value} [{', '.join(bounds)}]" if bounds else value


def _make_score_tables(results: Results) -> list[Table]:
    """Create the table of relative performance, if there is a reference method, and the table of returns."""
    keys, reference = ["task", "delay", "method"], results.reference
    finished_scores = {labels: rows["score"].to_numpy(float) for labels, rows in results.scores.groupby(keys)}

    def format_relative_performance(statistic: Statistic, tasks: list[str], delay: str, method: str) -> str:
        method_scores, references = (
            [finished_scores.get((task, delay, label), np.empty(0)) + results.offsets[task] for task in tasks]
            for label in (method, reference)
        )
        if min(map(len, method_scores + references)) == 0 or min(scores.mean() for scores in references) <= 0:
            return MISSING
        if method == reference:
            return f"{statistic([scores / scores.mean() for scores in method_scores]):.2f}"
        return format_estimate(estimate_relative_performance(statistic, method_scores, references), 2)

    rows = []
    for (task, delay), panel in results.planned.groupby(["task", "delay"], sort=False):
        for method, planned in panel.groupby("method", sort=False):
            scores = finished_scores.get((task, delay, method), np.empty(0))
            values = [
                format_estimate(bootstrap_estimate(statistic, [scores])) if len(scores) else MISSING
                for statistic in (compute_mean, compute_iqm)
            ]
            values += [format_relative_performance(compute_mean, [task], delay, method)] if reference else []
            rows.append([task, delay, method, f"{len(scores)}/{len(planned)}", *values])
    returns_table = Table(
        "Returns",
        f"A run's score is the mean return of its last {results.final_evals} evaluation(s). Seeds are those finished, "
        "of those planned. IQM is the interquartile mean. Brackets hold 95% bootstrap intervals over seeds.",
        ["Task", "Delay", "Method", "Seeds", "Mean", "IQM", *(["Relative"] if reference else [])],
        rows,
        n_labels=3,
    )
    if reference is None:
        return [returns_table]

    rows = []
    for delay, group in results.planned.groupby("delay", sort=False):
        for method, planned in group.groupby("method", sort=False):
            tasks = list(planned["task"].unique())
            n_finished = sum(len(finished_scores.get((task, delay, method), ())) for task in tasks)
            values = [
                format_relative_performance(statistic, tasks, delay, method)
                for statistic in (compute_mean, compute_iqm)
            ]
            rows.append([delay, method, str(len(tasks)), f"{n_finished}/{len(planned)}", *values])
    offset_notes = "".join(
        f" On {task}, {value:g} is first added to both." for task, value in results.offsets.items() if value
    )
    caption = (
        f"Score over the mean score of {reference} on the same task.{offset_notes} Mean averages over tasks, and "
        "IQM is the interquartile mean of the runs of all tasks. Brackets hold 95% bootstrap intervals, with the seeds "
        f"of both methods resampled within each task. {MISSING} "
        "means that a task has no finished run of one of the two, or that the divisor is not positive and the task "
        "needs a larger offset."
    )
    header = ["Delay", "Method", "Tasks", "Runs", "Mean", "IQM"]
    return [Table("Relative performance", caption, header, rows, n_labels=2), returns_table]


def _make_threshold_table(results: Results) -> Table:
    """Create the table of the steps that each method needs to reach ``THRESHOLD`` of the reference's score."""
    mean_scores = results.scores.groupby(["task", "delay", "method"])["score"].mean().to_dict()
    ratios = {}  # (task, delay, method) -> a frame with a row for each evaluation and a column for each seed
    for (task, delay, method), curves in results.curves.groupby(["task", "delay", "method"]):
        offset = results.offsets[task]
        if (divisor := mean_scores.get((task, delay, results.reference), math.nan) + offset) > 0:
            ratios[task, delay, method] = (
                curves.pivot(index="step", columns="seed", values="return") + offset
            ) / divisor

    def format_cells(statistic: Statistic, tasks: list[str], delay: str, method: str) -> list[str]:
        if any((task, delay, method) not in ratios for task in tasks):
            return [MISSING, MISSING]
        arrays = [ratios[task, delay, method].to_numpy() for task in tasks]
        step = find_threshold_step(statistic, ratios[tasks[0], delay, method].index.to_numpy(), arrays, THRESHOLD)
        has_reached = np.concatenate(arrays, axis=1).max(axis=0) >= THRESHOLD
        return [f"{step:,.0f}" if math.isfinite(step) else "not reached", f"{has_reached.sum()}/{len(has_reached)}"]

    rows = []
    for delay, group in results.planned.groupby("delay", sort=False):
        if len(tasks := list(group["task"].unique())) > 1:
            for method in group["method"].unique():
                rows.append(["All tasks", delay, method, *format_cells(compute_iqm, tasks, delay, method)])
    for (task, delay), panel in results.planned.groupby(["task", "delay"], sort=False):
        for method in panel["method"].unique():
            rows.append([task, delay, method, *format_cells(compute_mean, [task], delay, method)])
    caption = (
        f"The first evaluation at which the return is at least {THRESHOLD} of the mean score of {results.reference}, "
        "with offsets added to both. For one task the return is the mean over seeds; for all tasks it is the IQM of "
        "every run's ratio. Runs are those that reach it on their own, of those finished."
    )
    header = ["Task", "Delay", "Method", "Steps", "Runs"]
    return Table(f"Steps to {THRESHOLD} of the reference", caption, header, rows, n_labels=3)


def _make_time_table(results: Results) -> Table:
    """Create the table of mean training time per task, delay, method and machine."""
    groups = results.scores.groupby(["task", "delay", "method", "machine"], sort=False)["seconds"]
    rows = [[*map(str, labels), str(len(seconds)), f"{seconds.mean() / 60:.1f}"] for labels, seconds in groups]
    caption = "The mean for a run, without its evaluations. Times, here and in the plot, compare only on one machine."
    return Table("Training time", caption, ["Task", "Delay", "Method", "Machine", "Runs", "Minutes"], rows, n_labels=4)


def _make_code_table(results: Results) -> Table:
    """Create the table of the distinct source code that trained the runs."""
    rows = []
    for sources, runs in results.scores.drop_duplicates("run").groupby("sources", sort=False):
        commits = [commit[:10] + commit[40:] for commit in runs["commit"].unique() if commit]  # keeps "-dirty"
        rows.append([sources or "not recorded", ", ".join(commits) or MISSING, str(len(runs))])
    caption = "Digests of the source files that trained the runs, and the commits of sb3_delayed that had them."
    return Table("Code", caption, ["Sources", "Commits", "Runs"], rows, n_labels=2)


def _make_warnings_table(results: Results) -> Table:
    """Create the table of the warnings that each method's runs issued."""
    warnings = results.scores.assign(text=results.scores["warnings"].map(str.splitlines)).explode("text")
    rows = [
        [method, textwrap.shorten(text, MAX_WARNING_LENGTH), str(runs.nunique())]
        for (method, text), runs in warnings.groupby(["method", "text"], sort=False)["run"]
    ]
    return Table("Warnings", "scores.csv has each run's, in full.", ["Method", "Warning", "Runs"], rows, n_labels=2)


def make_tables(results: Results) -> list[Table]:
    """
    Create the tables of one spec, without those that would have no rows.

    :param results: the spec's results
    """
    tables = _make_score_tables(results) + ([_make_threshold_table(results)] if results.reference else [])
    tables += [_make_time_table(results), _make_code_table(results), _make_warnings_table(results)]
    return [table for table in tables if table.rows]
