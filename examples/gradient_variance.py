"""
The variance of the policy gradient under an HC critic and under Q-RNN (appendix D.4), on HalfCheetah at interval 20.

    python examples/gradient_variance.py --out runs/gradient_variance --jobs 2

It saves each seed as it ends and skips it next time, then prints a table and plots both statistics over training.
"""

import argparse
import json
from pathlib import Path

import gymnasium as gym
import joblib
import matplotlib.pyplot as plt
import numpy as np
import torch as th
import yaml
from scipy.stats import sem

from sb3_delayed import HCSAC, DelayedReward, IntervalPhase
from sb3_delayed.analysis import GradientVarianceCallback
from sb3_delayed.registry import get_hyperparams_path

MEASUREMENT_COUNT, WINDOW_COUNT = 1000, 10


def train_run(seed: int, steps: int, path: Path) -> None:
    """Train HC-Singleton under the fast preset, and save the callback's measurements to ``path``."""
    th.set_num_threads(1)
    settings = yaml.safe_load(get_hyperparams_path("hcsac_fast").read_text(encoding="utf-8"))["default"]
    del settings["n_timesteps"]
    settings["learning_starts"] = steps // 20
    env = IntervalPhase(DelayedReward(gym.make("HalfCheetah-v5"), 20))
    callback = GradientVarianceCallback(every=max(steps // settings["train_freq"] // MEASUREMENT_COUNT, 1))
    model = HCSAC(env=env, objective="paper", seed=seed, **settings).learn(steps, callback)
    result = {"variances": callback.variances, "squared_norms": callback.squared_norms}
    result = {
        key: {name: [float(f"{value:.4g}") for value in values] for name, values in part.items()}
        for key, part in result.items()
    }
    path.write_text(json.dumps(result | {"last_returns": [info["r"] for info in model.ep_info_buffer][-5:]}) + "\n")


def report_results(runs: list[dict], steps: int, output_directory: Path) -> None:
    """Print each critic's means over training, with standard errors over seeds, and plot them by window."""
    figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    print("| Critic | Variance | Squared norm of the mean | Their ratio |\n|---|--:|--:|--:|")
    for color, name in zip(("C0", "C1"), runs[0]["variances"], strict=True):
        values = np.array([[run[key][name] for run in runs] for key in ("variances", "squared_norms")])
        variances, squared_norms = values.mean(2)
        columns = variances, squared_norms, variances / squared_norms
        cells = [f"{each.mean():.3g}" + (f" ± {sem(each):.2g}" if len(runs) > 1 else "") for each in columns]
        print("|", " | ".join([name, *cells]), "|")
        variances, squared_norms = np.stack([part.mean(2) for part in np.array_split(values, WINDOW_COUNT, 2)], 2)
        for ax, curves in zip(axes, (variances, variances / squared_norms), strict=True):
            ax.plot(np.linspace(0, steps / 1000, WINDOW_COUNT + 1)[1:], curves.T, color)[0].set_label(name)
    for ax, title in zip(axes, ("variance", "variance / squared norm of the mean"), strict=True):
        ax.set(title=title, xlabel="training steps (thousands)", ylim=0)
    axes[0].legend()
    figure.savefig(output_directory / "variance.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The policy gradient's variance on HalfCheetah.")
    parser.add_argument("--out", type=Path, default=Path("runs/gradient_variance"))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    paths = {seed: args.out / f"{args.steps}_seed{seed}.json" for seed in range(args.seeds)}
    joblib.Parallel(args.jobs)(
        joblib.delayed(train_run)(seed, args.steps, path) for seed, path in paths.items() if not path.exists()
    )
    report_results([json.loads(path.read_text()) for path in paths.values()], args.steps, args.out)
