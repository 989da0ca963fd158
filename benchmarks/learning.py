"""
Compare what the default reward model learns with control arms, on small tasks.

    python -m benchmarks.learning run goal reacher --arms default base --out runs/learning
    python -m benchmarks.learning report --out runs/learning

Each run writes OUT/CASE/LABEL/SEED.json and is skipped if that file exists, so a command can be resumed, and
processes with disjoint runs can share OUT. To measure another installation of the package:

    PYTHONPATH=INSTALL:. python -P -m benchmarks.learning run --arms default --label NAME --expect-package INSTALL ...
"""

import argparse
import json
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback

import sb3_delayed
from benchmarks import tasks
from sb3_delayed import HCDQN, HCPPO, HCSAC, DelayedReward, LateReward, MarkIntervals
from sb3_delayed.experiments.provenance import compute_source_digest

ARMS = ("base", "dense", "default", "always")
#: Confirmation uses seeds from here upward. Tune on seeds below 100.
FIRST_SEED = 400
#: A learning curve has this many points, and a score is the mean of the last ``SCORED_POINTS``.
CURVE_POINTS, SCORED_POINTS = 20, 5
PACKAGE_DIRECTORY = Path(sb3_delayed.__file__).resolve().parent

Scores = dict[str, float]


class EpisodeRecorder(gym.Wrapper):
    """Record the undelayed reward of every step, and the return of every episode."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.step_rewards: list[float] = []
        self.episode_returns: list[float] = []
        self._episode_start = 0

    def step(self, action: Any) -> tasks.StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_rewards.append(float(info.get("dense_reward", reward)))
        if terminated or truncated:
            self.episode_returns.append(sum(self.step_rewards[self._episode_start :]))
            self._episode_start = len(self.step_rewards)
        return observation, reward, terminated, truncated, info


@dataclass(frozen=True)
class Window:
    """The deterministic policy at one point of a learning curve, and the training data since the previous point."""

    policy: tasks.Policy
    env: gym.Env
    step_rewards: list[float]
    episode_returns: list[float]


def measure_reward_rate(window: Window) -> Scores:
    """Return the training reward per 1000 steps, which also falls if the agent reaches a goal slowly."""
    return {"reward per 1000 steps": 1000 * statistics.fmean(window.step_rewards)}


def measure_training_return(window: Window) -> Scores:
    """Return the mean return of the training episodes. The window must be at least as long as an episode."""
    return {"training return": statistics.fmean(window.episode_returns)}


def measure_step_reward(window: Window, name: str, scale: float = 1.0) -> Scores:
    """Return ``scale`` times the policy's mean step reward in a ``ContextualEnv``."""
    return {name: scale * window.env.unwrapped.evaluate_policy(window.policy)}


def measure_point_reach(window: Window) -> Scores:
    """Run one episode, since the task and the policy are deterministic. A failure counts as 500 steps."""
    with gym.make("PointReach-v0") as env:
        observation, _ = env.reset(seed=0)
        step_count, terminated, truncated = 0, False, False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(window.policy(observation))
            step_count += 1
    return {"success rate": float(terminated), "episode length": step_count}


@dataclass(frozen=True)
class Case:
    """
    A task and its training settings. Unless ``is_on_policy``, discrete actions select DQN, and continuous ones SAC.

    :param make_env: creates the environment with its step rewards
    :param delay_reward: wraps it for every arm but ``dense``; None if the environment is used as it is
    :param measure: computes one point of the learning curve
    :param options: keyword arguments of the algorithm
    """

    make_env: Callable[[], gym.Env]
    delay_reward: Callable[[gym.Env], gym.Env] | None
    measure: Callable[[Window], Scores]
    options: dict[str, Any]
    total_timesteps: int
    seed_count: int = 8
    is_on_policy: bool = False


def delay_randomly(env: gym.Env, interval: int | None, aggregate: Callable[..., float]) -> gym.Env:
    """Apply ``DelayedReward`` with an ``aggregate`` that takes the environment's seeded generator as ``rng``."""
    return DelayedReward(env, interval, lambda rewards: aggregate(rewards, rng=env.np_random))


TINY_SAC = {
    "learning_rate": 3e-3,
    "tau": 0.02,
    "gamma": 0.95,
    "batch_size": 64,
    "train_freq": 2,
    "learning_starts": 800,
    "ent_coef": "auto_0.02",
    "policy_kwargs": {"net_arch": [32, 32]},
}
LOCOMOTION_SAC = {
    "learning_rate": 3e-3,
    "tau": 0.02,
    "batch_size": 128,
    "train_freq": 4,
    "learning_starts": 2500,
    "ent_coef": "auto_0.1",
    "policy_kwargs": {"net_arch": [64, 64]},
}
SHORT_EPISODE_SAC = LOCOMOTION_SAC | {"gamma": 0.9, "train_freq": 3, "learning_starts": 1000}
POINT_REACH_SAC = {
    "learning_rate": 2e-3,
    "tau": 0.01,
    "batch_size": 64,
    "learning_starts": 1000,
    "policy_kwargs": {"net_arch": [32, 32]},
}
SIGN_DQN = {
    "learning_rate": 1e-3,
    "gamma": 0.9,
    "target_update_interval": 100,
    "exploration_fraction": 0.5,
    "policy_kwargs": {"net_arch": [32]},
}
NAVIGATION_DQN = SIGN_DQN | {"learning_rate": 2e-3, "batch_size": 64, "policy_kwargs": {"net_arch": [32, 32]}}
PENDULUM_SAC = LOCOMOTION_SAC | {"gamma": 0.98, "train_freq": 2, "learning_starts": 500, "ent_coef": "auto"}
BANDIT_PPO = {"learning_rate": 2e-3, "n_steps": 256, "batch_size": 128, "n_epochs": 4}
PENDULUM_PPO = {
    "learning_rate": 1e-3,
    "n_steps": 1024,
    "batch_size": 128,
    "gamma": 0.9,
    "use_sde": True,
    "sde_sample_freq": 4,
}


def make_cases() -> dict[str, Case]:
    """Return every case by name."""
    per_episode = partial(DelayedReward, interval=None)
    mark_goal = partial(MarkIntervals, when=lambda observation, reward, info: reward > 0)
    sparse_sac = partial(Case, measure=measure_reward_rate, options=TINY_SAC, total_timesteps=3000)
    sparse_dqn = partial(Case, measure=measure_reward_rate, options=NAVIGATION_DQN, total_timesteps=5000)
    measure_accuracy = partial(measure_step_reward, name="accuracy")
    sign = partial(Case, measure=measure_accuracy, options=SIGN_DQN, total_timesteps=6000)
    outlier = sign(lambda: tasks.OutlierReward(tasks.SignEnv()), partial(DelayedReward, interval=2))

    def make_mujoco_case(env_id: str, options: dict[str, Any], total_timesteps: int, seed_count: int) -> Case:
        make_env = partial(gym.make, env_id)
        return Case(make_env, per_episode, measure_training_return, options, total_timesteps, seed_count)

    def make_late_case(make_env: Any, measure: Any, options: dict[str, Any], total_timesteps: int) -> Case:
        delay_reward = partial(LateReward, delay=(1, total_timesteps // 10))
        return Case(make_env, delay_reward, measure, options, total_timesteps, 5, is_on_policy="n_steps" in options)

    late_bandit = make_late_case(tasks.BanditEnv, measure_accuracy, NAVIGATION_DQN, 10_000)
    make_pendulum = partial(gym.make, "Pendulum-v1")
    half_cheetah = make_mujoco_case("HalfCheetah-v5", LOCOMOTION_SAC, 30_000, 5)
    return {
        "goal": sparse_sac(tasks.GoalEnv, None),
        "goal_pit": sparse_sac(tasks.GoalPitEnv, None),
        "goal_pit_random": sparse_sac(partial(tasks.GoalPitEnv, pit_reward=-1.0, goal_range=(0.2, 2.0)), None),
        "step_cost": sparse_sac(partial(tasks.GoalEnv, step_cost=0.01), None),
        "step_cost_marked": sparse_sac(partial(tasks.GoalEnv, step_cost=0.01), mark_goal),
        "corners": sparse_sac(tasks.CornersEnv, None),
        "goal_dqn": sparse_dqn(partial(tasks.GoalEnv, discrete=True), None),
        "goal_pit_dqn": sparse_dqn(partial(tasks.GoalPitEnv, discrete=True), None),
        "step_cost_marked_dqn": sparse_dqn(partial(tasks.GoalEnv, discrete=True, step_cost=0.01), mark_goal),
        "win_loss": Case(
            tasks.AlignmentEnv,
            partial(delay_randomly, interval=None, aggregate=tasks.compute_noisy_outcome),
            partial(measure_step_reward, name="fraction of optimal reward", scale=1 / 0.8),
            TINY_SAC | {"gamma": 0.5, "train_freq": 8},
            16_000,
        ),
        "win_loss_dqn": sign(tasks.SignEnv, partial(per_episode, aggregate=tasks.compute_majority_outcome)),
        "rating_dqn": sign(tasks.SignEnv, partial(per_episode, aggregate=tasks.compute_rating)),
        "outlier_dqn": outlier,
        # The outlier is stored at step 1000 and overwritten at step 3000.
        "outlier_evicted_dqn": replace(outlier, options=SIGN_DQN | {"buffer_size": 2000}),
        "heavy_tails_dqn": sign(
            tasks.SignEnv, partial(delay_randomly, interval=2, aggregate=tasks.compute_heavy_tailed_sum)
        ),
        "reacher": make_mujoco_case("Reacher-v5", SHORT_EPISODE_SAC, 10_000, 8),
        "hopper": make_mujoco_case("Hopper-v5", LOCOMOTION_SAC, 24_000, 5),
        "half_cheetah": half_cheetah,
        "point_reach": Case(
            partial(gym.make, "PointReach-v0", interval=1),
            partial(DelayedReward, interval=20, aggregate=np.max),
            measure_point_reach,
            POINT_REACH_SAC,
            30_000,
            seed_count=10,
        ),
        "tracking": Case(
            tasks.TrackingEnv,
            per_episode,
            partial(measure_step_reward, name="return", scale=100),
            SHORT_EPISODE_SAC,
            10_000,
        ),
        "half_cheetah_max": replace(half_cheetah, delay_reward=partial(DelayedReward, interval=20, aggregate="max")),
        "late_bandit_dqn": late_bandit,
        "late_30_bandit_dqn": replace(late_bandit, delay_reward=LateReward),
        "late_bandit_ppo": make_late_case(tasks.BanditEnv, measure_accuracy, BANDIT_PPO, 20_000),
        "late_pendulum": make_late_case(make_pendulum, measure_training_return, PENDULUM_SAC, 12_000),
        "late_pendulum_ppo": make_late_case(make_pendulum, measure_training_return, PENDULUM_PPO, 50_000),
    }


CASES = make_cases()
#: Cases that differ only in the delay have the same dense arm, which is trained and stored once.
SHARED_RUNS = {("half_cheetah_max", "dense"): "half_cheetah", ("late_30_bandit_dqn", "dense"): "late_bandit_dqn"}


class CurveCallback(BaseCallback):
    """Measure a case at ``CURVE_POINTS`` evenly spaced timesteps."""

    def __init__(self, case: Case, recorder: EpisodeRecorder) -> None:
        super().__init__()
        self.case, self.recorder = case, recorder
        self.period = case.total_timesteps // CURVE_POINTS
        self.curves: dict[str, list[float]] = defaultdict(list)

    def _predict_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.model.predict(observations, deterministic=True)[0]

    def _on_step(self) -> bool:
        if self.num_timesteps % self.period == 0:
            recorder = self.recorder
            episode_returns, recorder.episode_returns = recorder.episode_returns, []
            window = Window(self._predict_actions, recorder, recorder.step_rewards[-self.period :], episode_returns)
            for name, value in self.case.measure(window).items():
                self.curves[name].append(value)
        return True


def train_agent(case: Case, arm: str, seed: int) -> dict[str, Any]:
    """Train one agent, and return its scores, learning curves, settings and cost."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    env = case.make_env()
    if case.delay_reward is not None and arm != "dense":
        env = case.delay_reward(env)
    # On step rewards the HC classes equal their base algorithms and are faster, so the dense arm uses them.
    base_class, hc_class = (DQN, HCDQN) if isinstance(env.action_space, gym.spaces.Discrete) else (SAC, HCSAC)
    options = {"buffer_size": case.total_timesteps, **deepcopy(case.options)}
    if case.is_on_policy:
        base_class, hc_class, options = PPO, HCPPO, deepcopy(case.options)
    if arm == "always":
        options["detect_prizes"] = False
    with EpisodeRecorder(env) as recorder:
        callback = CurveCallback(case, recorder)
        algorithm = base_class if arm == "base" else hc_class
        algorithm("MlpPolicy", recorder, seed=seed, device="cpu", **options).learn(case.total_timesteps, callback)
    return {
        "scores": {name: statistics.fmean(curve[-SCORED_POINTS:]) for name, curve in callback.curves.items()},
        "curves": {name: [round(value, 4) for value in curve] for name, curve in callback.curves.items()},
        "total_timesteps": case.total_timesteps,
        "options": case.options,
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
    }


def list_runs(
    case_names: Sequence[str], arms: Sequence[str], seeds: Sequence[int] | None
) -> list[tuple[int, str, str]]:
    """Return (seed, case name, arm) tuples in order of seed, so that an interrupted command covers cases evenly."""
    runs = [
        (seed, SHARED_RUNS.get((name, arm), name), arm)
        for name in case_names
        for seed in seeds or range(FIRST_SEED, FIRST_SEED + CASES[name].seed_count)
        for arm in arms
    ]
    return sorted(runs, key=lambda run: run[0])


def execute_runs(runs: Sequence[tuple[int, str, str]], output_directory: Path, label: str | None = None) -> None:
    """Train the runs that have no result in ``output_directory``, and write each result atomically."""
    package = {"version": sb3_delayed.__version__, "source_hash": compute_source_digest(PACKAGE_DIRECTORY)}
    for seed, name, arm in runs:
        path = output_directory / name / (label or arm) / f"{seed}.json"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        result = train_agent(CASES[name], arm, seed)
        record = {"case": name, "arm": arm, "label": label or arm, "seed": seed, **package, **result}
        temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
        temporary_path.write_text(json.dumps(record) + "\n")
        temporary_path.replace(path)
        scores = ", ".join(f"{metric} {value:.3f}" for metric, value in result["scores"].items())
        print(f"{name} {label or arm} seed={seed}: {scores} ({result['cpu_seconds']} s of CPU)", flush=True)


def format_summary(values: Sequence[float]) -> str:
    """Format ``values`` as "mean ± standard error (count)". A single value has no standard error."""
    mean = statistics.fmean(values)
    decimals = 3 if abs(mean) < 2 else 2 if abs(mean) < 20 else 1
    error = f" ± {statistics.stdev(values) / math.sqrt(len(values)):.{decimals}f}" if len(values) > 1 else ""
    return f"{mean:.{decimals}f}{error} ({len(values)})"


def format_report(output_directory: Path) -> str:
    """Return a Markdown table with a row for each case and score, and a column for each label."""
    records = [json.loads(path.read_text()) for path in sorted(output_directory.glob("*/*/*.json"))]
    labels = sorted({record["label"] for record in records})
    lines = ["| Case | Score | " + " | ".join(labels) + " |", "|---|---|" + "--:|" * len(labels)]
    for name in CASES:
        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            if record["case"] == SHARED_RUNS.get((name, record["label"]), name):
                for metric, value in record["scores"].items():
                    scores[metric][record["label"]].append(value)
        for metric, values in scores.items():
            cells = [format_summary(values[label]) if label in values else "" for label in labels]
            lines.append("| " + " | ".join([name, metric, *cells]) + " |")
    return "\n".join([*lines, "", "Mean ± standard error (number of seeds)."])


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.learning", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="train the runs that have no result yet")
    run_parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="%(choices)s (default: all)")
    run_parser.add_argument(
        "--arms",
        nargs="+",
        choices=ARMS,
        required=True,
        help="base: SB3's class; dense: step rewards; default: the HC class; always: with detect_prizes=False",
    )
    run_parser.add_argument("--seeds", nargs="+", type=int, help=f"default: each case's seeds, from {FIRST_SEED}")
    run_parser.add_argument("--label", help="store a single arm under this name")
    run_parser.add_argument("--expect-package", type=Path, help="fail unless sb3_delayed is imported from here")
    report_parser = commands.add_parser("report", help="print the results as a Markdown table")
    for command_parser in (run_parser, report_parser):
        command_parser.add_argument("--out", type=Path, required=True, help="the directory of the results")
    args = parser.parse_args(arguments)

    if args.command == "report":
        if not any(args.out.glob("*/*/*.json")):
            parser.error(f"--out {args.out} contains no results.")
        print(format_report(args.out))
        return
    if args.label is not None and len(args.arms) != 1:
        parser.error(f"--label requires exactly one arm, got --arms {' '.join(args.arms)}.")
    if args.label is not None and (args.label == ".." or Path(args.label).name != args.label):
        parser.error(f"--label must be a single path component, got {args.label!r}.")
    if args.expect_package and args.expect_package.resolve() not in (PACKAGE_DIRECTORY, PACKAGE_DIRECTORY.parent):
        parser.error(f"sb3_delayed was imported from {PACKAGE_DIRECTORY}, not --expect-package {args.expect_package}.")
    th.set_num_threads(1)
    execute_runs(list_runs(args.cases or list(CASES), args.arms, args.seeds), args.out, args.label)


if __name__ == "__main__":
    main()
