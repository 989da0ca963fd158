"""``sb3-delayed report``, against independently calculated values."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_delayed.experiments import reporting
from sb3_delayed.experiments.cli import main
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.statistics import (
    bootstrap_estimate,
    compute_iqm,
    compute_mean,
    estimate_relative_performance,
)

RELEASED_SWEEPS = sorted(Path(__file__).parent.glob("fixtures/format_*/sweep"))


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr(reporting, "_write_plots", lambda *args: {})


def write_report(path):
    """Write the report, and return its Markdown without the padding of the columns."""
    return re.sub(" +", " ", reporting.write_report(path))


def write_fake_sweep(path, scores, offsets):
    """Write an output directory from ``scores``, which maps (task, method) to each seed's score or list of returns."""
    output_directory, entries = OutputDirectory(path), []
    template = json.loads(next(RELEASED_SWEEPS[0].glob("runs/*.json")).read_text())
    for (task, method), values in scores.items():
        for seed, score in enumerate(values):
            entries.append({"task": task, "delay": "20", "method": method, "seed": seed, "run": f"run{len(entries)}"})
            returns = enumerate(score if isinstance(score, list) else [-999, score - 1, score + 1], start=1)
            evaluations = [{"step": i, "seconds": i, "return": value} for i, value in returns]
            output_directory.write_json(
                output_directory.get_result_path(entries[-1]["run"]), template | {"evaluations": evaluations}
            )
    output_directory.write_json(
        path / "sweep.json", {"reference": "Dense", "offsets": offsets, "final_evals": 2, "cells": entries}
    )


def test_statistics():
    assert compute_iqm([np.array([0, 1, 2, 3]), np.array([4, 5, 6, 100])]) == 3.5
    assert compute_mean([np.array([0, 2]), np.array([5, 5, 5])]) == 3
    assert bootstrap_estimate(compute_mean, [np.array([7.0])]) == (7, None)
    assert bootstrap_estimate(compute_mean, [np.array([0.0, 2.0])]) == (1, (0, 2))
    sample = np.random.default_rng(0).normal(size=400)
    low, high = bootstrap_estimate(compute_mean, [sample]).interval
    assert high - low == pytest.approx(2 * 1.96 * sample.std() / 20, rel=0.05)
    assert estimate_relative_performance(compute_mean, [np.array([1.0, 1])], [np.array([1.0, 4])]) == (0.4, (0.25, 1))


def test_relative_performance_matches_the_papers_definition(tmp_path):
    scores = {("A", "Dense"): [100, 100], ("A", "HC"): [50, 50], ("B", "Dense"): [-10, -10], ("B", "HC"): [-20, -20]}
    write_fake_sweep(tmp_path, scores, {"A": 0, "B": 50})
    report = write_report(tmp_path)
    assert "| 20 | HC | 2 | 4/4 | 0.62 [0.62, 0.62] |" in report  # (50/100 + 30/40) / 2
    assert "| B | 20 | HC | 2/2 | -20.0 [-20.0, -20.0] | -20.0 [-20.0, -20.0] | 0.75 [0.75, 0.75] |" in report
    assert r"B & 20 & HC & 2/2 & $-$20.0" in (tmp_path / "report.tex").read_text()
    assert {path.name for path in tmp_path.glob("*.png")} == {"curves_by_steps.png", "curves_by_time.png"}


def test_iqm_over_tasks_matches_a_stratified_bootstrap(tmp_path, without_plots):
    rng = np.random.default_rng(1)
    dense, method = (rng.uniform(low, 2, (4, 5)) * np.array([[1], [10], [100], [1000]]) for low in (1, 0))
    scores = {(task, "Dense"): list(values) for task, values in zip("ABCD", dense, strict=True)}
    scores |= {(task, "HC"): list(values) for task, values in zip("ABCD", method, strict=True)}
    write_fake_sweep(tmp_path, scores, dict.fromkeys("ABCD", 0))

    def compute_expected_iqm(method, dense):
        return np.sort((method / dense.mean(axis=1, keepdims=True)).ravel())[5:15].mean()

    resamples = [
        compute_expected_iqm(*(np.take_along_axis(array, rng.integers(5, size=(4, 5)), 1) for array in (method, dense)))
        for _ in range(5000)
    ]
    row = re.search(r"\| 20 \| HC \| 4 \| 20/20 \| .* \| (.*) \[(.*), (.*)\] \|", write_report(tmp_path))
    expected = [compute_expected_iqm(method, dense), *np.percentile(resamples, [2.5, 97.5])]
    assert list(map(float, row.groups())) == pytest.approx(expected, abs=0.02)


def test_steps_to_threshold(tmp_path, without_plots):
    scores = {
        ("A", "Dense"): [[0, 80, 100, 100], [0, 80, 100, 100]],
        ("A", "HC"): [[0, 90, 90, 90], [0, 10, 60, 75]],  # the mean is 0, 50, 75, 82.5
        ("A", "SAC"): [[0, 0, 0, 79], [0, 0, 0, 79]],
        ("B", "Dense"): [[-10] * 4, [-10] * 4],  # 40 with the offset, so the threshold is -18
        ("B", "HC"): [[-50, -50, -14, -14], [-17, -50, -18, -18]],
    }
    write_fake_sweep(tmp_path, scores, {"A": 0, "B": 50})
    report = write_report(tmp_path)
    for row in [
        "A | 20 | Dense | 2 | 2/2",
        "A | 20 | HC | 4 | 1/2",
        "A | 20 | SAC | not reached | 0/2",
        "B | 20 | HC | 3 | 2/2",
        "All tasks | 20 | HC | 3 | 3/4",  # the middle two of 0.6, 0.8, 0.9 and 0.9
        "All tasks | 20 | SAC | n/a | n/a",
    ]:
        assert f"| {row} |" in report


def test_second_spec_keeps_the_rows_of_the_first(tmp_path, capsys, without_plots):
    def run_spec(name, seeds):
        text = (output_path / "spec.yml").read_text().replace("seeds: 2", f"seeds: {seeds}")
        (output_path / name).write_text(text)
        assert main(["run", str(output_path / name), "--out", str(output_path)]) == 0
        return pd.read_csv(output_path / "scores.csv", keep_default_na=False)[["spec", "seed"]].values.tolist()

    output_path = shutil.copytree(RELEASED_SWEEPS[0], tmp_path / "sweep")
    assert run_spec("a.yml", [0]) == [["a.yml", 0], ["", 0], ["", 1]]  # the released plan does not name its spec
    assert run_spec("renamed.yml", [0, 1]) == [["renamed.yml", 0], ["renamed.yml", 1]]
    assert run_spec("renamed.yml", [0]) == [["renamed.yml", 0]]
    assert run_spec("b_c.yml", [1]) == [["b_c.yml", 1], ["renamed.yml", 0]]
    assert "also holds renamed.yml" in capsys.readouterr().err
    assert run_spec("renamed.yml", [0]) == [["renamed.yml", 0], ["b_c.yml", 1]]
    sections = write_report(output_path).split("\n## ")[1:]
    assert [section.partition("\n")[0] for section in sections] == ["renamed.yml", r"b\_c.yml"]
    assert all("| Pendulum-v1 | 20 | HC | 1/1 |" in section for section in sections)
    assert r"\caption{Returns (b\_c.yml)." in (output_path / "report.tex").read_text()


def test_code_versions_and_warnings_are_listed(tmp_path, without_plots):
    write_fake_sweep(tmp_path, {("A", "Dense"): [1, 1, 1]}, {"A": 0})
    output_directory = OutputDirectory(tmp_path)
    for run, commit in [("run0", "a" * 40), ("run1", "b" * 40 + "-dirty")]:
        changes = {"commit": commit, "sources": {"sb3_delayed": "123"}, "warnings": ["UserWarning: a|b\nc"]}
        path = output_directory.get_result_path(run)
        output_directory.write_json(path, output_directory.read_json(path) | changes)
    report = write_report(tmp_path)
    assert "| sb3\\_delayed 123 | aaaaaaaaaa, bbbbbbbbbb-dirty | 2 |\n| not recorded | n/a | 1 |" in report
    assert r"| Dense | UserWarning: a\|b c | 2 |" in report


def test_report_without_finished_runs_removes_old_plots(tmp_path):
    write_fake_sweep(tmp_path, {("A", "Dense"): [1], ("A", "007"): [1]}, {"A": 0})
    shutil.rmtree(tmp_path / "runs")
    for name in ("curves_by_steps_2.png", "curves_by_hand.png"):
        (tmp_path / name).touch()
    assert "| A | 20 | 007 | 0/1 | n/a | n/a | n/a |" in write_report(tmp_path)
    assert [path.name for path in tmp_path.glob("*.png")] == ["curves_by_hand.png"]


def test_training_times_are_grouped_by_machine(tmp_path, without_plots):
    write_fake_sweep(tmp_path, {("A", "Dense"): [1, 1, 1]}, {"A": 0})
    output_directory = OutputDirectory(tmp_path)
    for run, machine, seconds in [("run0", "Slow", 600), ("run1", "Fast", 60), ("run2", "Slow", 300)]:
        changes = {"machine": machine, "evaluations": [{"step": 1, "seconds": seconds, "return": 1}]}
        output_directory.write_json(
            output_directory.get_result_path(run),
            output_directory.read_json(output_directory.get_result_path(run)) | changes,
        )
    assert "| A | 20 | Dense | Slow | 2 | 7.5 |\n| A | 20 | Dense | Fast | 1 | 1.0 |" in write_report(tmp_path)


def test_negative_reference_has_no_ratio(tmp_path, without_plots):
    write_fake_sweep(tmp_path, {("A", "Dense"): [-10], ("A", "HC"): [-20]}, {"A": 0})
    assert "| 20 | HC | 1 | 1/1 | n/a | n/a |" in write_report(tmp_path)


def test_labels_are_escaped(tmp_path):
    label = r"=a|b_$\c% <i>"
    write_fake_sweep(tmp_path, {("A", "Dense"): [1], ("A", label): [2]}, {"A": 0})
    assert r"| =a\|b\_\$\\c% \<i\> |" in write_report(tmp_path)
    assert r"=a\textbar{}b\_\$\textbackslash c\% \textless{}i" in (tmp_path / "report.tex").read_text()
    assert pd.read_csv(tmp_path / "scores.csv")["method"][1] == "'" + label


@pytest.mark.parametrize("fixture_path", RELEASED_SWEEPS, ids=lambda path: path.parent.name)
def test_released_sweep_formats_load(fixture_path, tmp_path, capsys):
    output_path = shutil.copytree(fixture_path, tmp_path / "sweep")
    assert main(["run", str(output_path / "spec.yml"), "--out", str(output_path)]) == 0
    assert "2 finished, 0 to train" in capsys.readouterr().out
    actual, expected = (pd.read_csv(path / "scores.csv") for path in (output_path, fixture_path))
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "has no sweep.json"),
        ("{", "is corrupt"),
        ('{"sb3_delayed_format": 99}', "upgrade"),
        ('{"sb3_delayed_format": 2}', "it lacks"),
    ],
)
def test_unreadable_output_directory_is_reported(contents, message, tmp_path, capsys):
    if contents:
        (tmp_path / "sweep.json").write_text(contents)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
