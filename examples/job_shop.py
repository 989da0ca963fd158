"""
Job-shop scheduling with action masks and one final reward: MaskablePPO against HCMaskablePPO.

Each episode is a new random instance. An action schedules the next operation of an unfinished job at its earliest
start. The only reward, after the last operation, is minus the makespan's excess over a lower bound.
"""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_delayed import HCMaskablePPO

JOB_COUNT, MACHINE_COUNT = 5, 4


class JobShop(gym.Env):
    """Observes, for each job, its next operation's start and duration, its remaining work, and whether it is done."""

    observation_space = spaces.Box(-np.inf, np.inf, (4 * JOB_COUNT,))
    action_space = spaces.Discrete(JOB_COUNT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.durations = self.np_random.uniform(0.1, 1, (JOB_COUNT, MACHINE_COUNT))
        self.machines = self.np_random.permuted(np.tile(np.arange(MACHINE_COUNT), (JOB_COUNT, 1)), axis=1)
        self.next_operations = np.zeros(JOB_COUNT, int)
        self.job_ends, self.machine_ends = np.zeros(JOB_COUNT), np.zeros(MACHINE_COUNT)
        return self._observe_jobs(), {}

    def action_masks(self) -> np.ndarray:
        return self.next_operations < MACHINE_COUNT

    def _observe_jobs(self) -> np.ndarray:
        is_open, operations = self.action_masks(), (range(JOB_COUNT), self.next_operations % MACHINE_COUNT)
        starts = np.maximum(self.job_ends, self.machine_ends[self.machines[operations]])
        delays = starts - starts[is_open].min(initial=starts.max())
        remaining_work = (self.durations * (np.arange(MACHINE_COUNT) >= self.next_operations[:, None])).sum(axis=1)
        return np.float32([delays * is_open, self.durations[operations] * is_open, remaining_work, ~is_open]).ravel()

    def step(self, job):
        operation = job, self.next_operations[job]
        machine = self.machines[operation]
        end = max(self.job_ends[job], self.machine_ends[machine]) + self.durations[operation]
        self.job_ends[job] = self.machine_ends[machine] = end
        self.next_operations[job] += 1
        if self.action_masks().any():
            return self._observe_jobs(), 0.0, False, False, {}
        machine_loads = np.bincount(self.machines.ravel(), self.durations.ravel())
        lower_bound = max(machine_loads.max(), self.durations.sum(axis=1).max())
        return self._observe_jobs(), 1 - self.job_ends.max() / lower_bound, True, False, {}


def train_and_evaluate(algorithm: type[MaskablePPO], steps: int, seed: int) -> float:
    """Train ``algorithm``, and return the makespan's mean excess over the lower bound on 200 new instances."""
    model = algorithm("MlpPolicy", make_vec_env(JobShop, 8), n_steps=128, batch_size=256, learning_rate=1e-3, seed=seed)
    return -evaluate_policy(model.learn(steps), make_vec_env(JobShop, 8, seed=10_000), n_eval_episodes=200)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="MaskablePPO and HCMaskablePPO on job-shop scheduling.")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    for algorithm in (MaskablePPO, HCMaskablePPO):
        excesses = [train_and_evaluate(algorithm, args.steps, seed) for seed in range(args.seeds)]
        by_seed = ", ".join(f"{excess:.1%}" for excess in excesses)
        print(f"{algorithm.__name__}: the makespan exceeds its lower bound by {np.mean(excesses):.1%} ({by_seed}).")
