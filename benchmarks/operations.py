"""Benchmarks of operations other than ``learn()``, each relative to its SB3 counterpart."""

import io
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from benchmarks.table import format_rows
from sb3_delayed import HCSAC, Episode, IntervalReplayBuffer, RewardRedistributor
from sb3_delayed.registry import get_hyperparams_path

Calls = dict[str, Callable[[], object]]
SPACES = gym.spaces.Box(-1, 1, (17,)), gym.spaces.Box(-1, 1, (6,))  # HalfCheetah's sizes
BUFFERS = {"SB3": ReplayBuffer, "intervals": IntervalReplayBuffer}


def make_add_function(buffer: ReplayBuffer, interval: int = 20) -> Callable[[], None]:
    """
    Return a function that adds one transition per environment.

    :param buffer: the buffer to add to
    :param interval: the number of steps between non-zero rewards
    """
    obs, action = (np.ones((buffer.n_envs, *space.shape), np.float32) for space in SPACES)
    zeros, infos = np.zeros(buffer.n_envs, np.float32), [{}] * buffer.n_envs
    return lambda: buffer.add(obs, obs, action, zeros + (buffer.pos % interval == interval - 1), zeros, infos)


def make_filled_buffer(cls: type[ReplayBuffer], size: int, interval: int = 20) -> ReplayBuffer:
    buffer = cls(size, *SPACES, "cpu", n_envs=100)
    timeit.timeit(make_add_function(buffer, interval), number=buffer.buffer_size)
    return buffer


def make_predict_calls(batch_size: int) -> Calls:
    obs = np.ones((batch_size, 17))
    return {
        cls.__name__: partial(cls("MlpPolicy", "HalfCheetah-v5", device="cpu").predict, obs) for cls in (SAC, HCSAC)
    }


def make_add_calls(n_envs: int) -> Calls:
    return {label: make_add_function(cls(100_000, *SPACES, "cpu", n_envs)) for label, cls in BUFFERS.items()}


def make_save_load_calls() -> Calls:
    def round_trip(buffer: ReplayBuffer) -> None:
        file = io.BytesIO()
        save_to_pkl(file, buffer)
        file.seek(0)
        load_from_pkl(file)

    return {label: partial(round_trip, make_filled_buffer(cls, 10**6)) for label, cls in BUFFERS.items()}


def make_model_save_load_calls() -> Calls:
    def round_trip(model: SAC) -> None:
        file = io.BytesIO()
        model.save(file)
        type(model).load(file, device="cpu")

    models = [cls("MlpPolicy", "DelayedHalfCheetah-v5", device="cpu", seed=0).learn(120) for cls in (SAC, HCSAC)]
    return {type(model).__name__: partial(round_trip, model) for model in models}


def make_startup_calls() -> Calls:
    """Return calls of a process that imports a class and builds a model."""
    return {
        name: partial(
            subprocess.run,
            [sys.executable, "-c", f"from {module} import {name} as A; A('MlpPolicy', 'Pendulum-v1')"],
            check=True,
        )
        for module, name in (("stable_baselines3", "SAC"), ("sb3_delayed", "HCSAC"))
    }


def make_fit_calls() -> Calls:
    """Return calls of ``fit`` on random episodes of 200 steps, with a reward that is quadratic in the action."""

    def fit(episodes: list[Episode]) -> None:
        RewardRedistributor(*SPACES, seed=0).fit(episodes)

    rng = np.random.default_rng(0)
    observations, actions = (rng.uniform(-1, 1, (5000, *shape)).astype(np.float32) for shape in ((201, 17), (200, 6)))
    rewards = np.zeros((5000, 200))
    rewards[:, -1] = observations[:, 1:, 0].sum(1) - np.square(actions).sum((1, 2))
    episodes = list(map(Episode, observations, actions, rewards, strict=True))
    return {"250k steps": partial(fit, episodes[:1250]), "1M steps": partial(fit, episodes)}


def make_sample_calls() -> Calls:
    return {
        f"from {n}M": partial(make_filled_buffer(IntervalReplayBuffer, n * 10**6).sample_intervals, 128)
        for n in (1, 10)
    }


def make_zoo_calls() -> Calls:
    """Return calls of the whole command, including startup, for 3000 steps and 2900 updates."""

    def train(algo: str, env: str, extra_settings: str = "") -> None:
        settings = f"batch_size:128 learning_starts:100 {extra_settings}"
        arguments = f"--algo {algo} --env {env} -n 3000 --num-threads 1 --device cpu --hyperparams {settings}"
        with tempfile.TemporaryDirectory() as work_directory:
            command = [
                sys.executable,
                "-m",
                "rl_zoo3.train",
                "--conf-file",
                get_hyperparams_path(algo),
                *arguments.split(),
            ]
            subprocess.run(command, cwd=work_directory, check=True, capture_output=True)

    return {
        "SAC": partial(train, "sac", "HalfCheetah-v5"),
        "HCSAC": partial(train, "hcsac", "DelayedHalfCheetah-v5", "objective:'spread'"),
        "HC-Singleton": partial(train, "hcsac", "DelayedHalfCheetah-v5", "objective:'paper'"),
    }


# Name -> the factory of the calls to time, and the number of calls per round.
OPERATIONS: dict[str, tuple[Callable[[], Calls], int]] = {
    "predict-1": (partial(make_predict_calls, 1), 300),
    "predict-256": (partial(make_predict_calls, 256), 100),
    "add-1": (partial(make_add_calls, 1), 3000),
    "add-16": (partial(make_add_calls, 16), 3000),
    "add-256": (partial(make_add_calls, 256), 300),
    "save-and-load": (make_save_load_calls, 1),
    "save-and-load-model": (make_model_save_load_calls, 3),
    "startup": (make_startup_calls, 1),
    "fit": (make_fit_calls, 1),
    "sample": (make_sample_calls, 300),
    "zoo": (make_zoo_calls, 1),
}


#: for the operations that take seconds
MAX_ROUNDS = {"zoo": 2, "startup": 3, "fit": 1}


def time_operation(name: str, rounds: int) -> list[str]:
    """
    Time the candidates in interleaved rounds, and return one table row per candidate.

    :param name: a key of ``OPERATIONS``
    :param rounds: the number of timing rounds
    """
    make_calls, n_calls = OPERATIONS[name]
    calls, rounds = make_calls(), min(rounds, MAX_ROUNDS.get(name, rounds))
    speeds = [[n_calls / timeit.timeit(call, number=n_calls) for call in calls.values()] for _ in range(rounds)]
    return format_rows(name, calls, np.array(speeds))
