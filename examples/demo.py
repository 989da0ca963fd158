"""Trains SAC and HCSAC on Pendulum, with the reward delayed by 20-step intervals, and saves their learning curves."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor

from sb3_delayed import HCSAC, DelayedReward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--out", default="demo.png")
args = parser.parse_args()

th.set_num_threads(1)  # additional threads slow down networks this small
figure, ax = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
for algorithm in (SAC, HCSAC):
    print(f"Training {algorithm.__name__}")
    env = Monitor(DelayedReward(gym.make("Pendulum-v1"), interval=20))
    model = algorithm("MlpPolicy", env, learning_rate=2e-3, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    model.learn(args.steps, progress_bar=True)
    returns = env.get_episode_rewards()
    ax.plot(range(200, args.steps + 1, 200), returns, label=algorithm.__name__)
    print(f"Mean return of its last {len(returns[-10:])} episodes: {sum(returns[-10:]) / len(returns[-10:]):.0f}")

ax.set(title="Pendulum, reward every 20 steps", xlabel="steps", ylabel="episode return")
ax.legend()
figure.savefig(args.out, dpi=120)
print(f"Saved {args.out}")
