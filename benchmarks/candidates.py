"""The workloads of the training benchmarks. Each candidate runs in a separate process."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_delayed import DelayedReward, LateReward
from sb3_delayed.accelerated.kernels import apply_linear, compute_weight_grad, multiply_matrices


@dataclass(frozen=True)
class BenchmarkConfig:
    """The configuration that all candidates of one benchmark share."""

    env: Any = "HalfCheetah-v5"
    width: int = 256
    batch_size: int = 128
    n_envs: int = 1
    train_freq: int = 1
    gradient_steps: int = 1
    threads: int = 1
    warmup_updates: int = 0  # updates before timing starts, during which some ReLU units become inactive
    learning_starts: int = 10_000
    round_steps: int = 80  # steps of each environment in a timing round
    buffer_size: int = 1_000_000
    fills_buffer: bool = False
    policy: str = "MlpPolicy"
    policy_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    device: str = "cpu"


@dataclass(frozen=True)
class Candidate:
    """An algorithm, named as ``module:Class``, with its interval length and options. Interval 1 is the dense reward."""

    algorithm: str
    interval: Any = 1
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    is_tagged: bool = False  # whether each step's reward arrives up to 30 steps late, with a tag


def _fill_buffer(buffer: Any) -> None:
    """Fill a replay buffer with copies of its stored rows."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        array[:] = np.resize(array[: buffer.pos], array.shape)
    buffer.full = True


def _make_learn_workload(candidate: Candidate, config: BenchmarkConfig) -> Callable[[], int]:
    """Return a function that makes one short ``learn()`` call and returns its number of steps."""
    module, name = candidate.algorithm.split(":")
    algorithm = getattr(import_module(module), name)
    wrapper = partial(DelayedReward, interval=candidate.interval) if candidate.interval != 1 else None
    env = make_vec_env(config.env, config.n_envs, seed=0, wrapper_class=LateReward if candidate.is_tagged else wrapper)
    if hasattr(algorithm, "load_replay_buffer"):
        options = {
            "batch_size": config.batch_size,
            "buffer_size": config.buffer_size,
            "learning_starts": config.learning_starts,
            "train_freq": config.train_freq,
            "gradient_steps": config.gradient_steps,
            "policy_kwargs": {"net_arch": [config.width] * 2, **config.policy_kwargs},
        }
        steps, warmup_steps = config.round_steps * config.n_envs, config.learning_starts + config.warmup_updates
    else:
        options, steps, warmup_steps = {}, 2048 * config.n_envs, 1
    model = algorithm(config.policy, env, seed=0, device=config.device, **options, **candidate.options)
    model.learn(warmup_steps)
    if config.fills_buffer:
        _fill_buffer(model.replay_buffer)

    def run_workload() -> int:
        model.learn(steps, reset_num_timesteps=False)
        return steps

    if module == "sbx" or config.fills_buffer:  # JAX compiles, and the copied rows are labeled
        run_workload()
    return run_workload


def _make_matmul_workload(config: BenchmarkConfig) -> Callable[[], int]:
    """Return a function that runs only the matrix products of 100 SAC updates, each with torch's faster backend."""
    env = make_vec_env(config.env)
    n_obs, n_actions, width = env.observation_space.shape[0], env.action_space.shape[0], config.width

    def make_layers(*sizes: int) -> list[tuple[th.Tensor, ...]]:
        shapes = [((config.batch_size, a), (b, a), (b,), (config.batch_size, b)) for a, b in pairwise(sizes)]
        return [tuple(th.randn(shape) for shape in layer) for layer in shapes]

    actor = make_layers(n_obs, width, width, 2 * n_actions)
    critics, targets = ([make_layers(n_obs + n_actions, width, width, 1) for _ in range(2)] for _ in range(2))
    forward_layers = [layer for net in (actor, actor, *targets, *critics, *critics) for layer in net]
    weight_grad_layers = [layer for net in (*critics, actor) for layer in net]
    input_grad_layers = [layer for net in (critics[0][1:], critics[1][1:], *critics, actor[1:]) for layer in net]

    def run_workload() -> int:
        for _ in range(100):
            for x, weight, bias, _ in forward_layers:
                apply_linear(x, weight, bias)
            for x, _, _, grad in weight_grad_layers:
                compute_weight_grad(grad, x)
            for _, weight, _, grad in input_grad_layers:
                multiply_matrices(grad, weight)
        return 100

    return run_workload


_workload: Callable[[], int]


def initialize_candidate(candidate: Candidate, config: BenchmarkConfig) -> None:
    """
    Create the candidate's workload in this process. Its first call includes the first update.

    :param candidate: the algorithm to time
    :param config: the benchmark's configuration
    """
    global _workload
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: config.threads])  # JAX has no thread-count option
    th.set_num_threads(config.threads)
    _workload = (
        _make_matmul_workload(config)
        if candidate.algorithm == "matmul_lower_bound"
        else _make_learn_workload(candidate, config)
    )


def measure_steps_per_second() -> float:
    """Time one call of this process's workload."""
    start_time = time.perf_counter()
    return _workload() / (time.perf_counter() - start_time)
