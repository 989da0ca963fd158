"""Markov rewards stay where they arrive, delayed ones are redistributed, and the choice does not oscillate."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from torch.testing import assert_close

from benchmarks import tasks
from sb3_delayed import HCDQN, HCSAC, DelayedReward, MarkIntervals
from tests.envs import make_small_model


def trace_selection(env, total_timesteps, **options):
    """Return the model, and for each 25 steps of random actions whether its labels differ from its rewards."""
    cls = HCDQN if isinstance(env.action_space, gym.spaces.Discrete) else HCSAC
    model, trace = make_small_model(cls, env, learning_starts=10**6, buffer_size=10_000, train_freq=25, **options), []
    while model.num_timesteps < total_timesteps:
        buffer = model.learn(25, reset_num_timesteps=False).replay_buffer
        trace.append(bool((buffer.labels != buffer.rewards).any()))
    assert np.count_nonzero(buffer.rewards) > 10
    return model, trace


def make_rating_env(aggregate=tasks.compute_rating):
    return DelayedReward(tasks.SignEnv(), None, aggregate)


def get_logged(model, key):
    model.logger.dump = lambda step: None
    model.dump_logs()
    return model.logger.name_to_value[key]


@pytest.mark.parametrize(
    "make_env",
    [
        tasks.GoalEnv,
        tasks.GoalPitEnv,
        partial(tasks.GoalPitEnv, pit_reward=-1.0, goal_range=(0.2, 2.0)),
        tasks.CornersEnv,
        partial(tasks.GoalEnv, step_cost=0.01),
        lambda: MarkIntervals(tasks.GoalEnv(step_cost=0.01), when=lambda obs, reward, info: reward > 0),
        tasks.SignEnv,
    ],
    ids=["goal", "pit", "random sizes", "corners", "step cost", "marked", "dense with zeros"],
)
def test_markov_rewards_stay_where_they_arrive(make_env):
    assert not any(trace_selection(make_env(), 6000)[1])


@pytest.mark.parametrize("detect_prizes", [True, False])
def test_detect_prizes_switches_the_selection(detect_prizes):
    model, trace = trace_selection(tasks.CornersEnv(), 2000, detect_prizes=detect_prizes)
    assert get_logged(model, "rollout/payouts_are_prizes") == (not trace[-1]) == detect_prizes


@pytest.mark.parametrize("aggregate", [tasks.compute_rating, tasks.compute_majority_outcome])
def test_an_outcome_after_a_random_length_is_redistributed_for_good(aggregate):
    model, trace = trace_selection(make_rating_env(aggregate), 6000)
    assert trace == sorted(trace)
    assert trace[80]
    assert get_logged(model, "rollout/holdout_r2") > 0.25 > get_logged(model, "rollout/last_step_holdout_r2")


def test_a_reward_that_becomes_constant_is_still_redistributed():
    outcomes = iter([tasks.compute_majority_outcome] * 60 + [lambda rewards: 1.0] * 1000)
    _, trace = trace_selection(make_rating_env(lambda rewards: next(outcomes)(rewards)), 8000)
    assert all(trace[80:])


def test_a_markov_reward_after_a_random_length_returns_to_its_step():
    _, trace = trace_selection(make_rating_env(lambda rewards: 3 * rewards[-1] - 1), 6000)
    assert not any(trace[-80:])


@pytest.mark.parametrize("interval", [5, None])
def test_intervals_that_a_clock_ends_are_redistributed_from_the_start(interval):
    assert all(trace_selection(DelayedReward(tasks.TrackingEnv(), interval), 1200)[1][3:])


def test_on_a_sparse_goal_the_weights_are_those_of_the_base_algorithm():
    expected, actual = (
        make_small_model(cls, tasks.GoalPitEnv(discrete=True), learning_starts=600).learn(900) for cls in (DQN, HCDQN)
    )
    assert np.count_nonzero(expected.replay_buffer.rewards) > 3
    assert actual.redistributor.optimizer_state.network_step_count > 0
    assert_close(actual.policy.state_dict(), expected.policy.state_dict(), atol=2e-5, rtol=1e-4)
