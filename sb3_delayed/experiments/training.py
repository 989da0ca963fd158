"""Trains and evaluates one job. As a script it reads the job from standard input."""

import json
import math
import platform
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_delayed.experiments.checkpoints import discard_corrupt_checkpoint, load_checkpoint, save_checkpoint
from sb3_delayed.experiments.factory import RunFactory
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.processes import exit_with_parent
from sb3_delayed.experiments.provenance import describe_code
from sb3_delayed.experiments.runs import Job, Run
from sb3_delayed.files import write_atomically

EVALUATION_SEED_OFFSET = 1_000_000  # added to the run's seed
MAX_WARNING_COUNT = 20  # distinct warnings in a result file; the log has all of them


class _ProgressCallback(BaseCallback):
    """Evaluate the policy, save checkpoints and stop training at ``run.steps``. The timer excludes this work."""

    def __init__(
        self, run: Run, envs: list[VecEnv], checkpoint_path: Path, checkpoint_seconds: float, progress: dict[str, Any]
    ) -> None:
        super().__init__()
        self.run, self.envs, self.progress = run, envs, progress
        self.checkpoint_path, self.checkpoint_seconds = checkpoint_path, checkpoint_seconds
        #: the evaluations of each run of the job, in the order of ``envs``
        self.curves: list[list[dict[str, Any]]] = [progress["evaluations"], *progress["other_evaluations"]]
        self._evaluation_steps = [*range(run.eval_every, run.steps, run.eval_every), run.steps][len(self.curves[0]) :]
        self._last_checkpoint_seconds, self._timer_start = progress["seconds"], time.perf_counter()

    def _stop_timer(self) -> float:
        self.progress["seconds"] += time.perf_counter() - self._timer_start
        return self.progress["seconds"]

    def _on_step(self) -> bool:
        while self._evaluation_steps and self.num_timesteps >= self._evaluation_steps[0]:
            step, seconds = self._evaluation_steps.pop(0), round(self._stop_timer(), 3)
            for env, curve in zip(self.envs, self.curves, strict=True):
                curve.append({"step": step, "seconds": seconds, "return": self._evaluate_policy(env)})
                print(curve[-1], flush=True)
            self._timer_start = time.perf_counter()
        return bool(self._evaluation_steps)

    def _evaluate_policy(self, env: VecEnv) -> float:
        if self.model.get_vec_normalize_env():
            sync_envs_normalization(self.training_env, env)
        env.seed(self.run.seed + EVALUATION_SEED_OFFSET)
        evaluate: Any = evaluate_with_masks if isinstance(self.model, MaskablePPO) else evaluate_policy
        score = float(np.mean(evaluate(self.model, env, self.run.eval_episodes)[0]))
        if not math.isfinite(score):
            raise ValueError(f"The return at step {self.num_timesteps} is {score}: check the environment's rewards.")
        return score

    def _on_rollout_start(self) -> None:
        # Only here has every step taken been stored and trained on.
        if (
            self.progress["seconds"] + time.perf_counter() - self._timer_start
            >= self._last_checkpoint_seconds + self.checkpoint_seconds
        ):
            self._last_checkpoint_seconds = self._stop_timer()
            with write_atomically(self.checkpoint_path) as temporary_path:
                save_checkpoint(temporary_path, self.model, self.progress)
            self._timer_start = time.perf_counter()


@contextmanager
def _record_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the text of each distinct warning. The warnings are still written to the log."""
    texts: list[str] = []

    def record_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if (text := f"{category.__name__}: {message}") not in texts and len(texts) < MAX_WARNING_COUNT:
            texts.append(text)
        show_warning(message, category, *location)

    show_warning, warnings.showwarning = warnings.showwarning, record_warning  # type: ignore[assignment]
    try:
        yield texts
    finally:
        warnings.showwarning = show_warning


def _resume_training(run: Run, factory: RunFactory, env: VecEnv, path: Path) -> tuple[BaseAlgorithm, dict[str, Any]]:
    print(f"Resuming from {path}. Delete it to start again.", flush=True)
    try:
        model, progress = load_checkpoint(path, factory.algorithm_class, env, run.settings.get("device", "auto"))
    except Exception as error:  # unpickling runs the user's code
        raise ValueError(f"cannot resume ({error!r}): restore the code that wrote {path}, or delete it.") from error
    progress["resumed_at"].append(model.num_timesteps)
    # The run's own seed would repeat its first episodes.
    model.set_random_seed(int(np.random.default_rng([run.seed, model.num_timesteps]).integers(2**31)))
    return model, progress


def train_job(job: Job, output_directory: OutputDirectory, module_directory: Path, checkpoint_seconds: float) -> None:
    """
    Train a job, resuming from its checkpoint if one exists, and write the result file of each of its runs.

    :param job: the job to train
    :param output_directory: the sweep's output directory
    :param module_directory: the directory of the spec
    :param checkpoint_seconds: training time between checkpoints
    """
    run, checkpoint_path = job.runs[0], output_directory.get_checkpoint_path(job.name)
    for temporary_path in checkpoint_path.parent.glob(".*.tmp"):  # left by a process that was killed while it wrote
        temporary_path.unlink()
    with _record_warnings() as warning_texts, ExitStack() as stack:
        factory = RunFactory(run)
        env = stack.enter_context(closing(factory.make_training_env()))
        evaluation_envs = [stack.enter_context(closing(RunFactory(item).make_evaluation_env())) for item in job.runs]
        progress: dict[str, Any] = {"seconds": 0.0, "resumed_at": [], "evaluations": [], "warnings": []}
        progress["other_evaluations"] = [[] for _ in job.runs[1:]]
        discard_corrupt_checkpoint(checkpoint_path)
        if checkpoint_path.exists():
            model, saved_progress = _resume_training(run, factory, env, checkpoint_path)
            progress |= saved_progress
        else:
            model = factory.make_model(env)
        code = describe_code([type(model), type(env.get_attr("unwrapped", 0)[0])], module_directory)
        saved_code = progress.get("code", code)
        if changes := {key: saved_code[key] for key in ("versions", "sources") if saved_code[key] != code[key]}:
            warnings.warn(f"The steps before {model.num_timesteps} ran other code: {changes}.", stacklevel=1)
        warning_texts[:] = dict.fromkeys(progress["warnings"] + warning_texts)
        progress |= {"code": code, "warnings": warning_texts}
        callback = _ProgressCallback(run, evaluation_envs, checkpoint_path, checkpoint_seconds, progress)
        model.learn(run.steps - model.num_timesteps, [callback, *factory.callbacks], reset_num_timesteps=False)
    if model.num_timesteps < run.steps:
        raise ValueError(
            f"Training stopped at step {model.num_timesteps} of {run.steps}: remove the callback that stops it."
        )
    processor = th.cpu.get_capabilities().get("cpu_name", platform.machine())
    shared_fields = code | {"machine": f"{platform.system()}, {processor}, {model.device}"}
    shared_fields |= {"resumed_at": progress["resumed_at"], "warnings": warning_texts}
    for item, curve in zip(job.runs, callback.curves, strict=True):
        contents = {"run": asdict(item)} | shared_fields | {"evaluations": curve}
        output_directory.write_json(output_directory.get_result_path(item.name), contents, checkpoint_path.parent)


def main() -> None:
    """Train the job that ``ProcessPool.run_process`` wrote to standard input."""
    th.set_num_threads(1)
    arguments = json.loads(sys.stdin.readline())
    exit_with_parent()
    sys.path.append(arguments["module_directory"])
    train_job(
        Job(tuple(Run(**fields) for fields in arguments["runs"])),
        OutputDirectory(Path(arguments["output_path"])),
        Path(arguments["module_directory"]),
        arguments["checkpoint_seconds"],
    )


if __name__ == "__main__":
    main()
