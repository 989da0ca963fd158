"""Plans: the labels and scoring options of each spec that has been run into an output directory."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.runs import Sweep

type Plan = dict[str, Any]


def _make_plan(sweep: Sweep, spec_name: str) -> Plan:
    cells = [
        {
            "task": entry.task,
            "delay": entry.delay,
            "method": entry.method,
            "seed": entry.run.seed,
            "run": entry.run.name,
        }
        for entry in sweep.entries
    ]
    scoring = {"reference": sweep.reference, "offsets": sweep.offsets, "final_evals": sweep.final_evals}
    return {"spec": spec_name} | scoring | {"cells": cells}


def _read_plan_files(output_directory: OutputDirectory) -> dict[Path, Plan]:
    paths = [output_directory.plan_path, *sorted(output_directory.other_plans_directory.glob("*.json"))]
    keys = ("reference", "offsets", "final_evals", "cells")
    return {path: output_directory.read_json(path, keys) for path in paths if path.exists()}


def _includes_plan(plan: Plan, other_plan: Plan) -> bool:
    """Return whether the tables of ``plan`` have every row of ``other_plan``, as they do if a spec is renamed."""
    cells, other_cells = ({frozenset(cell.items()) for cell in item["cells"]} for item in (plan, other_plan))
    return (
        other_cells <= cells
        and other_plan["offsets"].items() <= plan["offsets"].items()
        and all(plan[key] == other_plan[key] for key in ("reference", "final_evals"))
    )


def write_plan(output_directory: OutputDirectory, sweep: Sweep, spec_path: Path) -> list[str]:
    """
    Write ``sweep.json``. It replaces the plan of the same spec file; that of any other spec is kept, and reported too.

    :param output_directory: the sweep's output directory
    :param sweep: the expanded spec
    :param spec_path: the spec file, whose path from the output directory identifies the plan
    :return: messages for the user about the earlier plans
    """
    plan = _make_plan(sweep, Path(os.path.relpath(spec_path.resolve(), output_directory.path)).as_posix())
    run_names, messages, obsolete_paths = {cell["run"] for cell in plan["cells"]}, [], []
    with FileLock(output_directory.unfinished_directory / "plan.lock"):
        for path, other_plan in _read_plan_files(output_directory).items():
            spec_name = other_plan.get("spec")  # 0.1.0 did not record it
            other_run_names = {cell["run"] for cell in other_plan["cells"]} - run_names
            finished_count = sum(output_directory.get_result_path(name).exists() for name in other_run_names)
            if spec_name == plan["spec"] or (not spec_name and not finished_count) or _includes_plan(plan, other_plan):
                obsolete_paths += [path] if path != output_directory.plan_path else []
                if finished_count:
                    messages.append(
                        f"{finished_count} finished run(s) are no longer in this spec, so reports leave them out. "
                        "Their files are kept."
                    )
                continue
            if path == output_directory.plan_path:
                digest = hashlib.sha256(json.dumps(spec_name or other_plan).encode()).hexdigest()
                path = output_directory.other_plans_directory / f"{digest[:12]}.json"
                output_directory.write_json(path, other_plan)
            messages.append(
                f"The output directory also holds {spec_name or 'an earlier spec'}, which has its own section in the "
                f"report. To leave it out, delete {path}."
            )
        output_directory.write_json(output_directory.plan_path, plan)
        for path in obsolete_paths:
            path.unlink()
        output_directory.write_ignore_rules()
    return messages


def read_plans(output_directory: OutputDirectory) -> list[Plan]:
    """
    Return the plan of each spec, starting with the one that was run last.

    :param output_directory: the sweep's output directory
    """
    if not (plans := _read_plan_files(output_directory)):
        raise ValueError(
            f"{str(output_directory.path)!r} has no sweep.json: pass the --out directory of the 'run' command."
        )
    return list(plans.values())
