"""``sb3-delayed run``: trains the runs of a spec that have no result file yet."""

import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from sb3_delayed.experiments.factory import validate_runs
from sb3_delayed.experiments.launchers import launch_with_joblib
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.plans import write_plan
from sb3_delayed.experiments.processes import JobExecutor, JobOutcome
from sb3_delayed.experiments.results import load_results, write_csv
from sb3_delayed.experiments.runs import Job, SweepEntry, group_into_jobs
from sb3_delayed.experiments.spec import load_sweep
from sb3_delayed.validation import check_choice, check_integer


def _print_runs(entries: dict[str, SweepEntry], pending_jobs: list[Job], output_directory: OutputDirectory) -> None:
    statuses = {
        run.name: "resume" if output_directory.get_checkpoint_path(job.name).exists() else "new"
        for job in pending_jobs
        for run in job.runs
    }
    for name, entry in entries.items():
        print(f"{statuses.get(name, 'done'):6}  {entry}  ({name})")


def _monitor_outcomes(
    outcomes: Generator[JobOutcome],
    entries: dict[str, SweepEntry],
    pending_count: int,
    output_directory: OutputDirectory,
) -> int:
    """Show a progress bar, each failure and each distinct warning, and return the number of failed runs."""
    failed_count, shown_warnings = 0, set()
    with (
        closing(outcomes),
        tqdm(total=len(entries), initial=len(entries) - pending_count, unit="run", smoothing=0) as bar,
    ):
        for job, error_message, _ in outcomes:
            bar.update(len(job.runs))
            for run in job.runs:
                if error_message:
                    failed_count += 1
                    bar.write(f"Failed: {entries[run.name]}: {error_message}", sys.stderr)
                    continue
                for text in output_directory.read_json(output_directory.get_result_path(run.name)).get("warnings", ()):
                    if text not in shown_warnings:
                        shown_warnings.add(text)
                        bar.write(f"{entries[run.name]}: {text}", sys.stderr)
    return failed_count


def run_sweep(
    spec_path: Path, output_path: Path, jobs: int, methods: list[str] | None, launcher: str, dry_run: bool
) -> int:
    """
    Train the unfinished runs of a sweep.

    :param spec_path: the YAML spec; modules in its directory can be imported
    :param output_path: the output directory
    :param jobs: the maximum number of parallel runs
    :param methods: the labels of the only methods to train, or None for all
    :param launcher: ``"joblib"``, ``"slurm"`` or ``"submitit-local"``
    :param dry_run: whether to only validate and list the runs, and write nothing
    :return: the number of failed runs
    """
    check_integer("--jobs", jobs, 1)
    module_directory, output_directory = spec_path.resolve().parent, OutputDirectory(output_path.resolve())
    sys.path.append(str(module_directory))
    sweep = load_sweep(spec_path)
    for method in methods or ():
        check_choice("method", method, {entry.method for entry in sweep.entries})
    selected: dict[str, SweepEntry] = {}  # run name -> the first entry that has this run
    for entry in sweep.entries:
        if not methods or entry.method in methods:
            selected.setdefault(entry.run.name, entry)
    pending = [entry for name, entry in selected.items() if not output_directory.get_result_path(name).exists()]
    validate_runs(pending)
    pending_jobs = group_into_jobs(entry.run for entry in pending)

    if dry_run:
        _print_runs(selected, pending_jobs, output_directory)
    print(f"{len(selected)} runs: {len(selected) - len(pending)} finished, {len(pending)} to train.", flush=True)
    if dry_run:
        return 0

    executor = JobExecutor(output_directory, module_directory, sweep.checkpoint_seconds)
    if launcher == "joblib":
        outcomes = launch_with_joblib(executor, pending_jobs, jobs)
    else:
        from sb3_delayed.experiments.slurm import SubmititLauncher  # submitit is optional

        outcomes = SubmititLauncher(executor, jobs, sweep.slurm, launcher != "slurm").launch_jobs(pending_jobs)
    for message in write_plan(output_directory, sweep, spec_path):
        print(message, file=sys.stderr)
    failed_count = _monitor_outcomes(outcomes, selected, len(pending), output_directory)
    write_csv(load_results(output_directory), output_directory)
    if failed_count:
        print(f"{failed_count} of {len(selected)} runs failed. Run the same command to retry.", file=sys.stderr)
    return failed_count
