"""
Start from a log with one outcome an episode: find the steps that earned it, then warm-start training with it.

The log is a data frame of random Pendulum episodes. It stands for yours.
"""

import argparse

import gymnasium as gym
import numpy as np
import pandas as pd
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_delayed import HCSAC, Episode, RewardRedistributor, extract_episodes
from sb3_delayed.analysis import plot_credit


def record_log(env: gym.Env, episode_count: int) -> pd.DataFrame:
    """Return a row for each step, with the outcome in an episode's last row."""
    rows = []
    env.action_space.seed(0)
    for number in range(episode_count):
        (observation, _), truncated = env.reset(seed=number), False
        while not truncated:
            action = env.action_space.sample()
            next_observation, reward, _, truncated, _ = env.step(action)
            rows.append([f"run {number}", *observation, *action, reward if truncated else None])
            observation = next_observation
    return pd.DataFrame(rows, columns=["run", "cos", "sin", "speed", "torque", "outcome"])


def train_and_evaluate(env: gym.Env, episodes: list[Episode], steps: int, seed: int) -> float:
    """Return the mean return after ``steps`` steps of the environment, starting from ``episodes`` if there are any."""
    model = HCSAC(
        "MlpPolicy", env, learning_rate=3e-3, batch_size=128, tau=0.02, policy_kwargs={"net_arch": [64, 64]}, seed=seed
    )
    if episodes:
        model.add_episodes(episodes)
    return evaluate_policy(model.learn(steps), make_vec_env("Pendulum-v1", 10, seed=1000))[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Credit and a warm start from logged episodes.")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    env = gym.make("DelayedPendulum-v1", interval=None)
    episodes = extract_episodes(
        record_log(env, args.episodes),
        episode_column="run",
        observation_columns=["cos", "sin", "speed"],
        action_columns=["torque"],
        reward_column="outcome",
        terminated=False,  # a time limit ended them
    )
    redistributor = RewardRedistributor(env.observation_space, env.action_space, seed=0)
    print(redistributor.fit(episodes))
    plot_credit(redistributor.redistribute_rewards(episodes[0])).figure.savefig("credit.png")

    for label, log in [("Without the log", []), ("With the log", episodes)]:
        returns = [train_and_evaluate(env, log, args.steps, seed) for seed in range(args.seeds)]
        print(f"{label}: a return of {np.mean(returns):.0f} ({', '.join(f'{value:.0f}' for value in returns)}).")
