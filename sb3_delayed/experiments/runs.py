"""The data classes of a sweep: runs, the jobs that train them, their labeled entries, and the expanded spec."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Run:
    """
    All inputs of one training run, as JSON-serializable values. Field names and values are hashed into ``name``.

    :param env: a Gymnasium id, or ``module:id``
    :param env_kwargs: the environment's options
    :param delay: ``DelayedReward``'s options, or None for an environment that is already delayed
    :param dense: whether the learner receives the per-step rewards; the score is still the delayed task's return
    :param algo: an RL Zoo name, or a class's import path
    :param settings: an entry of an RL Zoo hyperparameter file
    :param seed: the random seed
    :param steps: the number of training steps
    :param eval_every: steps between evaluations
    :param eval_episodes: episodes in an evaluation
    """

    env: str
    env_kwargs: dict[str, Any]
    delay: dict[str, Any] | None
    dense: bool
    algo: str
    settings: dict[str, Any]
    seed: int
    steps: int
    eval_every: int
    eval_episodes: int

    @cached_property
    def name(self) -> str:
        """A file name that is the same on every machine, and changes with any field."""
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        name_parts = (re.sub("[^a-z0-9]+", "", part.lower())[-30:] for part in (self.env, self.algo))
        return "_".join([*name_parts, f"seed{self.seed}", digest[:12]])


@dataclass(frozen=True)
class Job:
    """
    The runs that one process trains. They share a model, and differ only in the delay under which it is evaluated.

    :param runs: one run, or several dense runs
    """

    runs: tuple[Run, ...]

    @cached_property
    def name(self) -> str:
        """The name of the job's checkpoint directory and log: that of its run, if it has only one."""
        first_name, *other_names = (run.name for run in self.runs)
        if not other_names:
            return first_name
        return f"{first_name}_{hashlib.sha256(' '.join(other_names).encode()).hexdigest()[:6]}"


def group_into_jobs(runs: Iterable[Run]) -> list[Job]:
    """
    Group the dense runs that differ only in their delay, which their training does not depend on.

    :param runs: distinct runs
    :return: the jobs, in the order of their first runs
    """
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault((replace(run, delay=None) if run.dense else run).name, []).append(run)
    return [Job(tuple(sorted(group, key=lambda run: run.name))) for group in groups.values()]


@dataclass(frozen=True)
class SweepEntry:
    """
    A run with its labels from the spec.

    Entries can share a run: all summed delays have the same dense reference run.

    :param task: the task's label
    :param delay: the delay's label
    :param method: the method's label
    :param run: the run
    """

    task: str
    delay: str
    method: str
    run: Run

    def __str__(self) -> str:
        return f"{self.task} | {self.delay} | {self.method} | seed {self.run.seed}"


@dataclass(frozen=True)
class Sweep:
    """
    An expanded spec.

    :param entries: the entries, ordered by seed, so that a partial sweep covers all methods equally
    :param reference: the method that relative performance is measured against
    :param offsets: for each task, the constant added to returns before relative performance is computed
    :param final_evals: the number of final evaluations that a run's score averages
    :param checkpoint_seconds: training time between checkpoints
    :param slurm: options of submitit's ``SlurmExecutor``
    """

    entries: list[SweepEntry]
    reference: str | None
    offsets: dict[str, float]
    final_evals: int
    checkpoint_seconds: float
    slurm: dict[str, Any]
