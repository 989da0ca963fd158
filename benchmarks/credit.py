"""
Measure offline how well ``RewardRedistributor`` recovers step rewards from one reward an episode.

    python -m benchmarks.credit                        # every task, five seeds
    python -m benchmarks.credit hopper gate --seeds 0 1

It is fitted to episodes of temporally correlated random actions. The score is the correlation of its rewards with the
true step rewards on ten new episodes, each centered on its own mean.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th

from benchmarks import tasks
from benchmarks.learning import FIRST_SEED, format_summary
from sb3_delayed import Episode, RewardRedistributor

TEST_EPISODE_COUNT = 10
#: of the Gaussian process whose tanh is the action, between consecutive steps
ACTION_CORRELATION = 0.9

#: each task's environment, and the number of episodes to fit
TASKS: dict[str, tuple[Callable[[], gym.Env], int]] = {
    "half_cheetah": (partial(gym.make, "HalfCheetah-v5"), 40),
    "hopper": (partial(gym.make, "Hopper-v5"), 200),
    "walker": (partial(gym.make, "Walker2d-v5"), 200),
    "reacher": (partial(gym.make, "Reacher-v5"), 100),
    "pendulum": (partial(gym.make, "Pendulum-v1"), 100),
    "tracking": (tasks.TrackingEnv, 300),
    "bump": (tasks.BumpEnv, 300),
    "gate": (tasks.GateEnv, 300),
}


def record_episode(env: gym.Env, rng: np.random.Generator) -> tuple[Episode, np.ndarray]:
    """Return an episode of random actions with its return on the last step, and its true step rewards."""
    observations, actions, rewards = [env.reset(seed=int(rng.integers(2**31)))[0]], [], []
    noise, terminated, truncated = rng.normal(size=env.action_space.shape), False, False
    while not (terminated or truncated):
        noise = ACTION_CORRELATION * noise + (1 - ACTION_CORRELATION**2) ** 0.5 * rng.normal(size=noise.shape)
        actions.append((np.tanh(noise) * env.action_space.high).astype(np.float32))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return Episode(observations, actions, [0] * (len(rewards) - 1) + [sum(rewards)], terminated), np.array(rewards)


def compute_correlation(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Return the correlation over all steps, after each episode's mean is subtracted."""
    centered = [np.concatenate([rewards - rewards.mean() for rewards in episodes]) for episodes in (actual, expected)]
    return float(np.corrcoef(*centered)[0, 1])


def measure_credit(name: str, seed: int) -> tuple[float, float]:
    """Return the correlation on one task and seed, and the CPU seconds that ``fit`` took."""
    (make_env, episode_count), rng = TASKS[name], np.random.default_rng(seed)
    with make_env() as env:
        records = [record_episode(env, rng) for _ in range(episode_count + TEST_EPISODE_COUNT)]
    redistributor, start = RewardRedistributor(env.observation_space, env.action_space, seed=seed), time.process_time()
    redistributor.fit([episode for episode, _ in records[:episode_count]])
    seconds, (episodes, true_rewards) = time.process_time() - start, zip(*records[episode_count:], strict=True)
    return compute_correlation(list(map(redistributor.redistribute_rewards, episodes)), list(true_rewards)), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.credit", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", choices=TASKS, metavar="TASK", help="%(choices)s (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_SEED, FIRST_SEED + 5))
    args = parser.parse_args()
    th.set_num_threads(1)
    print("| Task | Episodes | Correlation | Seconds to fit |\n|---|--:|--:|--:|")
    for name in args.tasks or TASKS:
        correlations, seconds = zip(*(measure_credit(name, seed) for seed in args.seeds), strict=True)
        print(f"| {name} | {TASKS[name][1]} | {format_summary(correlations)} | {np.mean(seconds):.1f} |", flush=True)
