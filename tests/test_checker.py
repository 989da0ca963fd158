import gymnasium as gym
import numpy as np
import pytest
from rl_zoo3.wrappers import FrameSkip
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from sb3_delayed import HCSAC, DelayedReward, LateReward, MarkIntervals, check_intervals
from tests.envs import ScriptedEnv, SignMatchEnv, make_small_model

IMMEDIATE_REWARDS = -np.random.default_rng(0).uniform(0.01, 0.1, 100)
MIXED_REWARDS = IMMEDIATE_REWARDS + np.tile([0] * 9 + [5], 10)


def test_reports_lengths(capsys):
    report = check_intervals(make_vec_env("DelayedPendulum-v1", 2, env_kwargs={"interval": 30}), 200)
    assert (report.flagged, report.n_abandoned, report.problems) == (True, 0, [])
    assert report.lengths.tolist() == [30] * 12 + [20] * 2
    assert "14 received a reward, 20 to 30 steps long" in capsys.readouterr().out


class GoalEnv(SignMatchEnv):
    """Terminates with the reward 1 once an action exceeds 0.6."""

    def step(self, action):
        is_goal = bool(action[0] > 0.6)
        return self.sample_observation(), float(is_goal), is_goal, False, {}


@pytest.mark.parametrize("is_markov", [True, False])
def test_reports_whether_rewards_would_stay_in_place(is_markov):
    env = GoalEnv() if is_markov else DelayedReward(SignMatchEnv(), 5)
    env.reset(seed=0)
    env.action_space.seed(0)
    report = check_intervals(env, 1000)
    assert report.prizes == ("detect_prizes=False" in str(report)) == is_markov


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "HalfCheetah-v5", "Reacher-v5"])
def test_dense_reward_reports_no_problem(env_id):
    venv = make_vec_env(env_id, seed=0)
    venv.action_space.seed(0)
    report = check_intervals(venv, 1000)
    assert not report.problems
    assert "dense" in str(report)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (ScriptedEnv(MIXED_REWARDS), "MarkIntervals(env, every=10)"),
        (ScriptedEnv([-1] * 6 + [3] + [-1] * 10 + [8]), "MarkIntervals(env, when="),
        (ScriptedEnv(np.kron([1, 0, 1, 1, 0, 0, 1], [0, 0, 0, 1])), "zero hides an interval's end"),
        (
            ScriptedEnv([0, 0, 1, 0], infos={2: {"interval_end": True}, 4: {"interval_end": True}}),
            "step that carries the interval reward",
        ),
        (gym.make("DelayedPendulum-v1", max_episode_steps=50), "time limit inside"),
        (ScriptedEnv([0] * 1000), "no interval received a reward"),
    ],
)
def test_reports_the_problem(env, message):
    (problem,) = check_intervals(env, 500).problems
    assert message in problem


def test_suggested_wrapper_removes_the_problem():
    report = check_intervals(MarkIntervals(ScriptedEnv(MIXED_REWARDS), every=10), 500)
    assert (report.problems, set(report.lengths)) == ([], {10})


def test_reports_a_frame_skip_outside_the_delay():
    (problem,) = check_intervals(FrameSkip(gym.make("DelayedPendulum-v1"), 3), 600).problems
    assert "repeats actions" in problem


class LastStepEnv(SignMatchEnv):
    """Every fifth step rewards its own action, so the earlier steps are irrelevant."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward * (self.t % 5 == 0), terminated, truncated, info


@pytest.mark.parametrize(
    ("make_env", "expected", "message"),
    [
        (lambda: DelayedReward(SignMatchEnv(), (3, 7)), True, "Earlier steps predict the reward"),
        (GoalEnv, False, "leaves it where it arrives"),
        (LastStepEnv, True, "have not been shown to predict"),
        (SignMatchEnv, False, "expect no gain"),
        (lambda: DelayedReward(SignMatchEnv(horizon=100), None), None, "too few intervals"),
        (lambda: LateReward(SignMatchEnv()), False, "Rewards are tagged"),
    ],
)
def test_the_verdict_is_that_of_training(make_env, expected, message):
    report = check_intervals(make_env(), 1000)
    assert (report.redistributes, report.problems) == (expected, [])
    assert message in str(report)
    if expected is not None:
        buffer = make_small_model(HCSAC, make_env(), learning_starts=1000, buffer_size=1000).learn(1000).replay_buffer
        assert (buffer.labels != buffer.rewards).any() == expected


def test_amounts_that_have_not_arrived_are_no_evidence():
    report = check_intervals(LateReward(SignMatchEnv(), 1000), 300)
    assert report.redistributes is None
    assert "no tagged amount arrived" in report.problems[0]


def test_the_seed_determines_the_report():
    first, second, other = (check_intervals(GoalEnv(), 300, seed=seed) for seed in (1, 1, 2))
    assert (str(first), first.lengths.tolist()) == (str(second), second.lengths.tolist())
    assert first.lengths.tolist() != other.lengths.tolist()


class ActionRecorder(SignMatchEnv):
    def __init__(self, action_space):
        super().__init__()
        self.action_space, self.actions = action_space, set()

    def step(self, action):
        self.actions.add(tuple(np.ravel(action).tolist()))
        return super().step(np.ravel(action))


@pytest.mark.parametrize(
    ("action_space", "mask", "expected_actions", "algorithm"),
    [
        (gym.spaces.Discrete(3), [1, 0, 1], {(0,), (2,)}, "HCDQN"),
        (gym.spaces.MultiDiscrete([2, 3]), [0, 1, 1, 1, 0], {(1, 0), (1, 1)}, "HCPPO"),
        (gym.spaces.MultiBinary(2), [1, 1, 0, 1], {(0, 1), (1, 1)}, "HCPPO"),
    ],
)
def test_masks_hold_and_select_the_algorithm(action_space, mask, expected_actions, algorithm):
    assert check_intervals(ActionRecorder(action_space), 50).recommended_algorithm == algorithm
    env = ActionRecorder(action_space)
    report = check_intervals(ActionMasker(env, lambda env: np.array(mask, bool)), 50)
    assert (env.actions, report.recommended_algorithm) == (expected_actions, "HCMaskablePPO")
    assert "HCSAC" not in str(report)


def test_a_mask_with_no_valid_action():
    with pytest.raises(ValueError, match="at least one valid value"):
        check_intervals(ActionMasker(SignMatchEnv(discrete=True), lambda env: np.zeros(2, bool)))


@pytest.mark.parametrize("kind", SignMatchEnv.SPACES)
def test_every_observation_space(kind):
    report = check_intervals(DelayedReward(SignMatchEnv(kind), 5), 160)
    assert (report.redistributes, report.recommended_algorithm) == (True, "HCSAC")
