"""
An ordinary SB3 script, ported to an inherently delayed reward. Two lines changed; both are marked.

A grower sets the heating each day and incurs its cost immediately. The crop is weighed only at each harvest.
"""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed import HCSAC, MarkIntervals, check_intervals

DAYS_TO_HARVEST, DAYS = 14, 70


class Greenhouse(gym.Env):
    """Observes the day's outside temperature and sunlight. Plants grow with sunlight, and best at 24 °C."""

    observation_space = spaces.Box(np.float32([4, 0]), np.float32([20, 1]))
    action_space = spaces.Box(0, 25, (1,), np.float32)  # degrees of heating

    def _sample_weather(self) -> np.ndarray:
        self.outside_temperature, self.sunlight = self.np_random.uniform([4, 0], [20, 1])
        return np.float32([self.outside_temperature, self.sunlight])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.crop = 0, 0.0
        return self._sample_weather(), {}

    def step(self, action):
        self.day += 1
        heating = float(action[0])
        self.crop += 4 * self.sunlight * np.exp(-(((self.outside_temperature + heating - 24) / 6) ** 2))
        reward = -0.04 * heating
        if self.day % DAYS_TO_HARVEST == 0:
            reward, self.crop = reward + self.crop, 0.0
        return self._sample_weather(), reward, False, self.day == DAYS, {}


def make_env() -> gym.Env:
    # Changed: every step has a cost, so the reward alone does not show which steps are harvests.
    return MarkIntervals(Greenhouse(), every=DAYS_TO_HARVEST)


def train_and_evaluate(algorithm: type[SAC], steps: int) -> float:
    """Train ``algorithm`` for ``steps`` steps, and return the mean profit per season."""
    env = VecNormalize(make_vec_env(make_env, n_envs=2, seed=0))
    model = algorithm("MlpPolicy", env, learning_rate=2e-3, policy_kwargs={"net_arch": [64, 64]}, gamma=0.9, seed=0)
    model.learn(steps)
    env.training = False
    return float(np.mean(evaluate_policy(model, env, n_eval_episodes=50)[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="SAC and HCSAC in a greenhouse.")
    parser.add_argument("--steps", type=int, default=6000)
    steps = parser.parse_args().steps

    print("Without marked intervals:")
    check_intervals(Greenhouse())
    print("\nWith its harvests marked:")
    check_intervals(make_env())
    print(f"\nSAC earns {train_and_evaluate(SAC, steps):.0f} a season.")
    print(f"HCSAC earns {train_and_evaluate(HCSAC, steps):.0f}.")  # Changed: the class.
