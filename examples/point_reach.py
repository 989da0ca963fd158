"""
Point Reach (Figures 1 and 4 of the paper): HC-Singleton against the default HCSAC, SAC and the baselines.

    python examples/point_reach.py --out runs/point_reach --jobs 2

It saves each run as it ends and skips it next time, then plots the learning curves, H's heat map and the variance of
the policy gradient.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import joblib
import matplotlib.pyplot as plt
import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_delayed import HCSAC
from sb3_delayed.analysis import GradientVarianceCallback, plot_gradient_variance, plot_point_reach, point_reach_credit
from sb3_delayed.baselines import IRCR, RRD, TrajectorySAC
from sb3_delayed.experiments.factory import DenseRewardWrapper

HIDDEN_SIZE, N_EVALUATIONS = 64, 20
METHODS = {
    "HC-Singleton": partial(HCSAC, objective="paper"),
    "HCSAC": HCSAC,
    "IRCR": IRCR,
    "Uniform split": partial(IRCR, rescale=False),
    "RRD": partial(RRD, reward_net_arch=[HIDDEN_SIZE, HIDDEN_SIZE]),
    "SAC": SAC,
    "Dense SAC": lambda policy, env, **settings: SAC(policy, DenseRewardWrapper(env), **settings),
    "Q-RNN": partial(TrajectorySAC, history_kwargs={"hidden_size": HIDDEN_SIZE}),
}


def train_run(method: str, seed: int, steps: int, path: Path) -> None:
    """Train one method on one seed, and save its evaluation results to ``path``."""
    th.set_num_threads(1)
    env, eval_env = (Monitor(gym.make("PointReach-v0", phase=True)) for _ in range(2))
    settings = {
        "batch_size": 128,
        "learning_starts": steps // 10,
        "policy_kwargs": {"net_arch": [HIDDEN_SIZE, HIDDEN_SIZE]},
    }
    model = METHODS[method]("MlpPolicy", env, seed=seed, **settings)
    variance_callback = (
        GradientVarianceCallback(steps // 50, {"hidden_size": HIDDEN_SIZE}) if method == "HC-Singleton" else None
    )
    result: dict = {"steps": [], "lengths": [], "returns": []}
    for _ in range(N_EVALUATIONS):
        model.learn(steps // N_EVALUATIONS, variance_callback, reset_num_timesteps=False)
        # The task and the evaluated policy are both deterministic, so one episode is sufficient.
        (score,), (length,) = evaluate_policy(model, eval_env, 1, return_episode_rewards=True)
        for key, value in {"steps": model.num_timesteps, "lengths": int(length), "returns": float(score)}.items():
            result[key].append(value)
    if variance_callback is not None:
        result |= {"variances": variance_callback.variances, "credits": point_reach_credit(model).round(4).tolist()}
    path.write_text(json.dumps(result) + "\n")
    print(f"{method}, seed {seed}: the last episodes took {result['lengths'][-3:]} steps", flush=True)


def save_figures(results: dict[str, list[dict]], output_directory: Path) -> None:
    """Save the three figures."""
    n_columns = (len(results) + 1) // 2
    figure, axes = plt.subplots(2, n_columns, figsize=(11, 5.5), layout="constrained", sharex=True, sharey=True)
    for ax, (method, runs) in zip(axes.flat[: len(results)], results.items(), strict=True):
        for seed, run in enumerate(runs):
            ax.plot(np.array(run["steps"]) / 1000, run["lengths"], label=f"seed {seed}", alpha=0.8)
        ax.axhline(95, color="0.5", linestyle=":")
        ax.set(title=method, ylim=(0, 520))
    figure.supxlabel("training steps (thousands)")
    figure.supylabel("steps to the target (truncated at 500)")
    axes.flat[0].legend(loc="center left")
    figure.savefig(output_directory / "curves.png", dpi=110)

    runs = results["HC-Singleton"]
    figure, axes = plt.subplots(1, len(runs), figsize=(4 * len(runs), 3.3), layout="constrained", squeeze=False)
    for seed, (ax, run) in enumerate(zip(axes[0], runs, strict=True)):
        plot_point_reach(np.array(run["credits"]), ax).set_title(f"seed {seed}")
    figure.savefig(output_directory / "heat_map.png", dpi=90)
    plot_gradient_variance([run["variances"] for run in runs]).figure.savefig(
        output_directory / "variance.png", dpi=110
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="HC against SAC and the baselines on Point Reach.")
    parser.add_argument("--out", type=Path, default=Path("runs/point_reach"))
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    seeds = range(args.seeds)
    paths = {
        (name, seed): args.out / f"{name.replace(' ', '-')}_{args.steps}_seed{seed}.json"
        for seed in seeds
        for name in METHODS
    }
    joblib.Parallel(args.jobs)(
        joblib.delayed(train_run)(name, seed, args.steps, path)
        for (name, seed), path in paths.items()
        if not path.exists()
    )
    save_figures({name: [json.loads(paths[name, seed].read_text()) for seed in seeds] for name in METHODS}, args.out)
