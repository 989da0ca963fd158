"""The learning benchmark's rewards, run bookkeeping and report, against values worked out by hand."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import learning, tasks


def step_from(env, position, action):
    """Return (reward, terminated, truncated, info) of one step from ``position``."""
    env.reset(seed=0)
    env.unwrapped.position = np.array(position)
    return env.step(np.array(action))[1:]


def make_delayed_env(name):
    case = learning.CASES[name]
    return case.delay_reward(case.make_env())


@pytest.mark.parametrize(
    ("name", "position", "action", "expected_reward", "expected_terminated"),
    [
        ("goal", (0.2, 0.6), (1, 0), 1, True),
        ("goal", (0.2, 0.6), (0.4, 0), 0, False),
        ("goal_dqn", (0.6, 0.2), 1, 1, True),
        ("goal_dqn", (0.6, 0.2), 3, 0, False),
        ("goal_pit", (0.2, 0.6), (1, 0), 1, True),
        ("goal_pit", (-0.1, -0.5), (-1, 0), -10, True),
        ("goal_pit_random", (-0.1, -0.5), (-1, 0), -1, True),
        ("step_cost", (0.0, 0.0), (1, 0), -0.01, False),
        ("step_cost", (0.2, 0.6), (1, 0), 0.99, True),
        ("corners", (-0.4, -0.4), (-1, -1), 1, True),
        ("corners", (0.4, -0.4), (1, -1), -3, True),
        ("corners", (0.4, 0.4), (1, 0), 0, False),
    ],
)
def test_navigation_rewards(name, position, action, expected_reward, expected_terminated):
    reward, terminated, _, _ = step_from(learning.CASES[name].make_env(), position, action)
    assert (reward, terminated) == (pytest.approx(expected_reward), expected_terminated)


def test_navigation_is_truncated_after_50_steps():
    env = tasks.GoalEnv()
    env.reset(seed=0)
    assert [env.step(np.zeros(2))[1:4] for _ in range(50)] == [(0, False, False)] * 49 + [(0, False, True)]


def test_marked_step_cost_ends_an_interval_only_at_the_goal():
    env = make_delayed_env("step_cost_marked")
    assert step_from(env, (0.0, 0.0), (1, 0)) == (-0.01, False, False, {"interval_end": False})
    assert step_from(env, (0.2, 0.6), (1, 0)) == (0.99, True, False, {"interval_end": True})


def test_contextual_rewards():
    observation, action = np.array([np.pi / 6, 0.5, -0.5, 0.7]), np.array([0.5, 0.25])
    assert tasks.TrackingEnv().compute_rewards(observation, action) == pytest.approx(-0.3 - 0.6)
    assert tasks.AlignmentEnv().compute_rewards(observation, action) == pytest.approx(np.pi / 12 + 0.125)
    assert tasks.SignEnv().evaluate_policy(lambda observations: observations[:, 0] > 0) == 1
    assert tasks.AlignmentEnv().evaluate_policy(lambda batch: np.sign(batch[:, :2])) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("name", "expected"), [("rating_dqn", 2), ("win_loss_dqn", -1)])
def test_episode_reward_with_one_correct_action_in_four(name, expected):
    env = make_delayed_env(name)
    observation, _ = env.reset(seed=0)
    env.unwrapped.remaining_steps = 4
    results = []
    for is_correct in (True, False, False, False):
        observation, reward, terminated, _, _ = env.step(int((observation[0] > 0) == is_correct))
        results.append((reward, terminated))
    assert results == [(0, False)] * 3 + [(expected, True)]


def test_outlier_occurs_once_across_episodes():
    env = tasks.OutlierReward(tasks.GoalEnv(), outlier_step=2)
    assert [step_from(env, (0.0, 0.0), (0, 0))[0] for _ in range(4)] == [0, 1e6, 0, 0]


def test_point_reach_score_counts_steps():
    def measure(action):
        return learning.measure_point_reach(learning.Window(lambda _: np.array(action), None, [], []))

    assert measure([1.0, 0.55]) == {"success rate": 1, "episode length": 90}
    assert measure([1.0, 0.0]) == {"success rate": 0, "episode length": 500}


def test_runs_are_ordered_by_seed():
    runs = learning.list_runs(["hopper", "goal"], ["base"], None)
    assert runs[:3] == [(400, "hopper", "base"), (400, "goal", "base"), (401, "hopper", "base")]
    assert (len(runs), runs[-1]) == (5 + 8, (407, "goal", "base"))


def test_max_form_shares_the_dense_arm_of_half_cheetah():
    runs = learning.list_runs(["half_cheetah_max"], ["dense", "default"], [0])
    assert runs == [(0, "half_cheetah", "dense"), (0, "half_cheetah_max", "default")]


def test_run_stores_its_label_and_is_not_repeated(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(learning.CASES, "rating_dqn", replace(learning.CASES["rating_dqn"], total_timesteps=200))
    for _ in range(2):
        learning.main(["run", "rating_dqn", "--arms", "always", "--label", "old", "--seeds", "1", f"--out={tmp_path}"])
    assert len(capsys.readouterr().out.splitlines()) == 1
    record = json.loads((tmp_path / "rating_dqn/old/1.json").read_text())
    curve = record["curves"]["accuracy"]
    assert (record["arm"], record["label"], len(curve)) == ("always", "old", 20)
    assert record["scores"]["accuracy"] == pytest.approx(sum(curve[15:]) / 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--arms", "base", "dense", "--label", "old"], "exactly one arm"),
        (["run", "--arms", "base", "--label", "a/b"], "single path component"),
        (["run", "--arms", "base", "--expect-package", "missing"], "was imported from"),
        (["report"], "contains no results"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        learning.main([*arguments, f"--out={tmp_path}"])
    assert message in capsys.readouterr().err


def test_report_shows_mean_standard_error_and_seed_count(tmp_path):
    runs = [("goal", "base", 1), ("goal", "base", 2), ("goal", "base", 6), ("hopper", "dense", 500)]
    for seed, (name, label, score) in enumerate(runs):
        path = tmp_path / name / label / f"{seed}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"case": name, "label": label, "scores": {"return": score}}))
    assert learning.format_report(tmp_path).splitlines()[:4] == [
        "| Case | Score | base | dense |",
        "|---|---|--:|--:|",
        "| goal | return | 3.00 ± 1.53 (3) |  |",  # variance = (4 + 1 + 9) / 2 = 7; sqrt(7 / 3) = 1.53
        "| hopper | return |  | 500.0 (1) |",
    ]
