"""
Rewards that arrive later with a tag: DQN against HCDQN.

Each step shows one of five offers to a customer. If it is the right one, the customer converts 1 to 30 steps later.
Only conversions are ever reported, and each names its customer.
"""

import argparse
from collections import defaultdict

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_delayed import HCDQN

OFFER_COUNT = 5


class Offers(gym.Env):
    """Observes the customer's segment. The right offer has the segment's number."""

    observation_space = spaces.Discrete(OFFER_COUNT)
    action_space = spaces.Discrete(OFFER_COUNT)

    def __init__(self):
        self.customer, self.conversions = 0, defaultdict(dict)  # by the step at which they arrive

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.segment = self.np_random.integers(OFFER_COUNT)
        return self.segment, {}

    def step(self, action):
        self.customer += 1
        if action == self.segment:
            self.conversions[self.customer + self.np_random.integers(1, 31)][self.customer] = 1.0
        arrived = self.conversions.pop(self.customer, {})
        info = {"reward_tag": self.customer, "tagged_rewards": arrived}
        return self.segment, float(sum(arrived.values())), True, False, info


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="DQN and HCDQN on conversions that arrive late.")
    parser.add_argument("--steps", type=int, default=5000)
    steps, segments = parser.parse_args().steps, np.arange(OFFER_COUNT)

    for algorithm in (DQN, HCDQN):
        model = algorithm("MlpPolicy", Offers(), learning_rate=1e-3, exploration_fraction=0.5, seed=0).learn(steps)
        accuracy = np.mean(model.predict(segments, deterministic=True)[0] == segments)
        print(f"{algorithm.__name__} shows the right offer to {accuracy:.0%} of the segments.")
