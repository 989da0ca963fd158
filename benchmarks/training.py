"""Training throughput through ``learn()``, relative to the base algorithm on dense reward."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch as th

from benchmarks.candidates import BenchmarkConfig, Candidate, initialize_candidate, measure_steps_per_second
from benchmarks.table import format_rows
from benchmarks.tasks import ImageEnv

SAC, TD3, DQN, PPO = (Candidate(f"stable_baselines3:{name}") for name in ("SAC", "TD3", "DQN", "PPO"))
TQC, CROSSQ = (Candidate(f"sb3_contrib:{name}") for name in ("TQC", "CrossQ"))
SBX_SAC, MATRIX_PRODUCTS = Candidate("sbx:SAC"), Candidate("matmul_lower_bound")


def make_hc_candidate(interval: object = 20, algorithm: str = "HCSAC", **options: object) -> Candidate:
    return Candidate(f"sb3_delayed:{algorithm}", interval, options)


def make_baseline_candidate(algorithm: str, **options: object) -> Candidate:
    return Candidate(f"sb3_delayed.baselines:{algorithm}", 20, options)


def make_objective_candidates(
    suffix: str = "", names: tuple[str, str] = ("HCSAC", "HC-Singleton"), **options: Any
) -> dict[str, Candidate]:
    """Return the default objective and the paper's, labeled by ``names`` and ``suffix``."""
    candidates = make_hc_candidate(**options), make_hc_candidate(objective="paper", **options)
    return {name + suffix: candidate for name, candidate in zip(names, candidates, strict=True)}


def make_singleton_benchmark(**config: Any) -> tuple[BenchmarkConfig, dict[str, Candidate]]:
    return BenchmarkConfig(**config), {"SB3 SAC": SAC, "HCSAC": make_hc_candidate()}


# The first candidate of each benchmark is its reference.
TRAINING_BENCHMARKS: dict[str, tuple[BenchmarkConfig, dict[str, Candidate]]] = {
    "main": (
        BenchmarkConfig(),
        {
            "SB3 SAC": SAC,
            **make_objective_candidates(),
            "SBX SAC": SBX_SAC,
            "matrix products": MATRIX_PRODUCTS,
        },
    ),
    "lengths": (
        BenchmarkConfig(),
        {
            "SB3 SAC": SAC,
            **make_objective_candidates(", interval 60", interval=60),
            **make_objective_candidates(", whole episodes", interval=None),
            **make_objective_candidates(", 1 to 1000", interval=(1, 1000)),
        },
    ),
    "histories": (
        BenchmarkConfig(),
        {
            "SB3 SAC": SAC,
            **make_objective_candidates(names=("HCSAC, pairwise", "HC-Pairwise-1"), history="pairwise"),
            **make_objective_candidates(names=("HCSAC, GRU", "HC-GRU"), history="gru"),
        },
    ),
    "td3": (
        BenchmarkConfig(),
        {"SB3 TD3": TD3, **make_objective_candidates(names=("HCTD3", "HC-Singleton (TD3)"), algorithm="HCTD3")},
    ),
    "tqc": (BenchmarkConfig(), {"TQC": TQC, "HCTQC": make_hc_candidate(algorithm="HCTQC")}),
    "crossq": (BenchmarkConfig(), {"CrossQ": CROSSQ, "HCCrossQ": make_hc_candidate(algorithm="HCCrossQ")}),
    "dqn": (
        BenchmarkConfig("CartPole-v1", 64, 32, round_steps=400),
        {"SB3 DQN": DQN, "HCDQN": make_hc_candidate(algorithm="HCDQN")},
    ),
    "batch-256": (BenchmarkConfig(batch_size=256), {"SB3 SAC": SAC, **make_objective_candidates()}),
    "pendulum": make_singleton_benchmark(env="Pendulum-v1"),
    "humanoid": make_singleton_benchmark(env="Humanoid-v5"),
    "width-64": make_singleton_benchmark(width=64),
    "16-envs": make_singleton_benchmark(n_envs=16),
    "20-gradient-steps": make_singleton_benchmark(train_freq=20, gradient_steps=20),
    "256-envs": make_singleton_benchmark(n_envs=256, round_steps=20),
    "full-buffer": make_singleton_benchmark(fills_buffer=True),
    "plain-path": make_singleton_benchmark(policy_kwargs={"optimizer_class": th.optim.AdamW}),
    "tagged": (BenchmarkConfig(), {"SB3 SAC": SAC, "HCSAC": Candidate("sb3_delayed:HCSAC", is_tagged=True)}),
    "images": (
        BenchmarkConfig(
            ImageEnv,
            batch_size=32,
            train_freq=4,
            learning_starts=4000,
            round_steps=500,
            buffer_size=10_000,
            policy="CnnPolicy",
        ),
        {
            "SB3 DQN": DQN,
            "interval 1000": make_hc_candidate(1000, "HCDQN"),
            "interval 1000, overlap 1": make_hc_candidate(1000, "HCDQN", overlap=1),
        },
    ),
    "2-threads": make_singleton_benchmark(threads=2),
    "after-10k-updates": make_singleton_benchmark(warmup_updates=10_000),
    "baselines": (
        BenchmarkConfig(),
        {
            "SB3 SAC": SAC,
            "IRCR": make_baseline_candidate("IRCR"),
            "RRD": make_baseline_candidate("RRD"),
            "Q-RNN": make_baseline_candidate("TrajectorySAC"),
        },
    ),
    "on-policy": (
        BenchmarkConfig(),
        {
            "SB3 PPO": PPO,
            "HCPPO": make_hc_candidate(algorithm="HCPPO"),
            "RUDDER": make_baseline_candidate("RUDDER"),
            "LIRPG": make_baseline_candidate("LIRPG"),
        },
    ),
}


def run_benchmark(name: str, rounds: int, device: str = "cpu") -> list[str]:
    """
    Time the candidates in interleaved rounds, and return one table row per candidate.

    :param name: a key of ``TRAINING_BENCHMARKS``
    :param rounds: the number of timing rounds
    :param device: the torch device; on any but the CPU, only the candidates of SB3 and of this package run
    """
    config, candidates = TRAINING_BENCHMARKS[name]
    if device != "cpu":
        config = replace(config, device=device)
        candidates = {label: each for label, each in candidates.items() if each not in (SBX_SAC, MATRIX_PRODUCTS)}
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in candidates]
        for worker, candidate in zip(workers, candidates.values(), strict=True):
            worker.submit(initialize_candidate, candidate, config).result()
        speeds = np.array(
            [[worker.submit(measure_steps_per_second).result() for worker in workers] for _ in range(rounds)]
        )
    return format_rows(name, candidates, speeds)
