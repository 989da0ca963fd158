"""Expand a sweep spec into runs."""

import math
from itertools import product
from pathlib import Path
from typing import Any

from sb3_delayed.experiments.runs import Run, Sweep, SweepEntry
from sb3_delayed.experiments.schema import MAX_RUNS, Delay, Method, Options, Spec, Task, validate_value
from sb3_delayed.experiments.settings import (
    ALGORITHMS_BY_NAME,
    get_algorithm_class,
    get_default_hyperparams_path,
    get_option_names,
    read_settings,
    validate_settings,
)
from sb3_delayed.experiments.yaml_loader import prefix_errors, read_yaml
from sb3_delayed.validation import check_choice

MAX_EVALUATIONS = 100_000  # in one run
NO_DELAY = Delay(interval=1)


def _get_offset(task: Task) -> float:
    if task.offset is not None:
        return task.offset
    return 50.0 if task.env.removeprefix("Delayed").startswith("Reacher-") else 0.0  # appendix D.5


def _check_combinations(spec: Spec) -> None:
    """Raise a ``ValueError`` if the tasks, methods and delays do not fit together, or give too many runs."""
    dense_task_labels = [label for label, task in spec.tasks.items() if not task.delayed]
    dense_method_labels = [label for label, method in spec.methods.items() if method.dense]
    if dense_task_labels and not spec.delays:
        raise ValueError(
            f"task {dense_task_labels[0]!r}: no delay: add a line such as 'delays: [20]', or set 'delayed: true' "
            "on the task."
        )
    if spec.delays and not dense_task_labels:
        raise ValueError("'delays' applies to no task, as all have 'delayed: true': remove it.")
    if dense_method_labels and not dense_task_labels:
        raise ValueError(
            f"method {dense_method_labels[0]!r}: 'dense: true' requires per-step rewards, but all tasks are delayed: "
            "remove it."
        )
    panel_count = sum(1 if task.delayed else len(spec.delays) for task in spec.tasks.values())
    if (run_count := panel_count * len(spec.methods) * len(spec.seeds)) > MAX_RUNS:
        raise ValueError(
            f"tasks × delays × methods × seeds is {run_count:,}, which exceeds the limit of {MAX_RUNS:,} runs: "
            "split the spec."
        )


def _make_schedule_fields(spec: Spec) -> dict[str, Any]:
    """Return the fields that every ``Run`` of the spec shares."""
    eval_every = spec.eval_every or math.ceil(spec.steps / 20)
    if spec.steps > eval_every * MAX_EVALUATIONS:
        raise ValueError(
            f"steps={spec.steps} and eval_every={eval_every} exceed the limit of {MAX_EVALUATIONS:,} evaluations in "
            "a run: increase eval_every."
        )
    return {"steps": spec.steps, "eval_every": eval_every, "eval_episodes": spec.eval_episodes}


def _make_method_fields(spec: Spec, task: Task, method: Method, spec_directory: Path) -> dict[str, Any]:
    """Return the fields of a ``Run`` that depend only on its task and method."""
    algo = method.algo.lower() if method.algo.lower() in ALGORITHMS_BY_NAME else method.algo
    cls, method_settings = get_algorithm_class(algo), method.model_extra or {}
    for key in method_settings:
        check_choice(f"{cls.__name__} option", key, get_option_names(cls) | set(Method.model_fields))
    path = spec_directory / method.hyperparams if method.hyperparams else get_default_hyperparams_path(cls)
    preset = read_settings(path, task.env, task.delayed)
    settings = validate_settings(cls, preset | spec.settings | task.settings | method_settings)
    env_kwargs = validate_value(Options, settings.pop("env_kwargs", {}), "env_kwargs") | task.env_kwargs
    return {"env": task.env, "env_kwargs": env_kwargs, "dense": method.dense, "algo": algo, "settings": settings}


def _add_delay(fields: dict[str, Any], delay: Delay) -> dict[str, Any]:
    """Return the result of ``_make_method_fields`` with a delay, whose overlap also reaches the algorithm."""
    settings = fields["settings"]
    if fields["dense"] and delay.aggregate == "sum":
        delay = NO_DELAY  # every summed delay has the same return, so they share one dense run
    if delay.overlap and not fields["dense"] and "overlap" in get_option_names(get_algorithm_class(fields["algo"])):
        settings = settings | {"overlap": settings.get("overlap", delay.overlap)}
    return fields | {"delay": delay.model_dump(), "settings": settings}


def _expand_spec(spec: Spec, spec_directory: Path) -> Sweep:
    _check_combinations(spec)
    schedule_fields = _make_schedule_fields(spec)
    combinations: list[tuple[str, str, str, dict[str, Any]]] = []
    for (task_label, task), (method_label, method) in product(spec.tasks.items(), spec.methods.items()):
        if task.delayed and method.dense:
            continue
        with prefix_errors(f"method {method_label!r} on {task_label!r}"):
            fields = _make_method_fields(spec, task, method, spec_directory) | schedule_fields
        if task.delayed:
            combinations.append((task_label, "built in", method_label, fields | {"delay": None}))
        else:
            combinations += [
                (task_label, delay.label, method_label, _add_delay(fields, delay)) for delay in spec.delays
            ]

    reference = spec.reference
    if "reference" not in spec.model_fields_set:
        reference = next((label for label, method in spec.methods.items() if method.dense), None)
    return Sweep(
        entries=[
            SweepEntry(task_label, delay_label, method_label, Run(seed=seed, **fields))
            for seed in spec.seeds
            for task_label, delay_label, method_label, fields in combinations
        ],
        reference=None if reference is None else check_choice("reference method", reference, spec.methods),
        offsets={label: _get_offset(task) for label, task in spec.tasks.items()},
        final_evals=spec.final_evals,
        checkpoint_seconds=spec.checkpoint_seconds,
        slurm=spec.slurm,
    )


def load_sweep(path: Path) -> Sweep:
    """
    Load and expand a spec, or raise a ``ValueError`` that names the invalid key.

    :param path: the YAML spec
    """
    with prefix_errors(str(path)):
        return _expand_spec(validate_value(Spec, read_yaml(path)), path.parent)
