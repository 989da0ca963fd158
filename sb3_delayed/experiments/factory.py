"""Builds a run's environments and model, with RL Zoo interpreting the settings."""

import io
from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing, redirect_stdout
from copy import deepcopy
from dataclasses import replace
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_delayed.envs.wrappers import DelayedReward, StepResult
from sb3_delayed.experiments.runs import Run, SweepEntry
from sb3_delayed.experiments.settings import get_algorithm_class
from sb3_delayed.intervals import INTERVAL_END


def make_task(run: Run) -> gym.Env:
    """
    Create the environment whose return is the run's score.

    :param run: the run, which names the environment and its delay
    """
    env = gym.make(run.env, **run.env_kwargs)
    if run.delay is None:
        return env
    if env.has_wrapper_attr("longest_interval"):
        raise ValueError(f"{run.env!r} is already delayed: set 'delayed: true' on the task, or use its dense version.")
    return DelayedReward(env, run.delay["interval"], run.delay["aggregate"], run.delay["overlap"])


# RL Zoo creates environments by id and wraps them directly in Monitor, so the delay must be part of the id.
TASK_ID = "SweepTask-v0"
gym.register(TASK_ID, f"{__name__}:make_task", order_enforce=False, disable_env_checker=True)


class DenseRewardWrapper(gym.Wrapper):
    """
    Replace the delayed reward with the per-step reward that an inner ``DelayedReward`` reports in ``info``.

    :param env: an environment that contains a ``DelayedReward`` wrapper
    """

    longest_interval = 1

    def step(self, action: Any) -> StepResult:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, info["dense_reward"], terminated, truncated, {**info, INTERVAL_END: True}


class RunFactory(ExperimentManager):
    """
    Create the environments and the model of one run with RL Zoo's experiment manager, without a log directory.

    :param run: the run to build
    """

    def __init__(self, run: Run) -> None:
        super().__init__(Namespace(), run.algo, TASK_ID, "", env_kwargs={"run": run}, seed=run.seed, verbose=0)
        self.algorithm_class = get_algorithm_class(run.algo)
        settings = deepcopy(run.settings) | {"n_timesteps": run.steps}
        self._model_kwargs, wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(settings)
        self.env_wrapper = wrapper
        if run.dense:
            self.env_wrapper = (lambda env: wrapper(DenseRewardWrapper(env))) if wrapper else DenseRewardWrapper

    def make_training_env(self) -> VecEnv:
        """Create the ``n_envs`` training environments."""
        return self.create_envs(self.n_envs, no_log=True)

    def make_evaluation_env(self) -> VecEnv:
        """Create one evaluation environment."""
        return self.create_envs(1, eval_env=True)

    def make_model(self, env: VecEnv) -> BaseAlgorithm:
        """
        Create an untrained model.

        :param env: the training environment
        """
        return self.algorithm_class(
            env=env, seed=self.seed, **self._preprocess_action_noise(dict(self._model_kwargs), {}, env)
        )


def validate_runs(entries: Iterable[SweepEntry]) -> None:
    """
    Build each method once per task and once per delay, so that invalid settings raise before training starts.

    :param entries: the sweep entries to validate
    """
    validated_keys: set[tuple[str, ...]] = set()
    for entry in entries:
        keys = {("task", entry.task, entry.method), ("delay", entry.delay, entry.method)}
        if keys <= validated_keys:
            continue
        validated_keys |= keys
        try:
            # The machine that submits a sweep need not have the device that trains it.
            factory = RunFactory(replace(entry.run, settings=entry.run.settings | {"device": "cpu"}))
            with redirect_stdout(io.StringIO()), closing(factory.make_training_env()) as env:
                factory.make_model(env)
        except Exception as error:  # environments, wrappers and algorithms can raise any exception type
            raise ValueError(
                f"method {entry.method!r} cannot be built on task {entry.task!r} (delay {entry.delay}) with "
                f"the settings {entry.run.settings}. Correct the spec:\n{type(error).__name__}: {error}"
            ) from error
