import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.monitor import Monitor

from sb3_delayed import DelayedReward, IntervalPhase, MarkIntervals
from sb3_delayed.envs.registration import DENSE_IDS
from tests.envs import ScriptedEnv, SignMatchEnv

REGISTERED_IDS = [
    env_id for env_id, spec in gym.registry.items() if str(spec.entry_point).startswith("sb3_delayed.envs.")
]


def run_episode(env, seed=0, action=None):
    """Return the observations, rewards and infos of one episode."""
    observations, rewards, infos, done = [env.reset(seed=seed)[0]], [], [], False
    env.action_space.seed(seed)
    while not done:
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample() if action is None else action)
        observations.append(obs), rewards.append(reward), infos.append(info)
        done = terminated or truncated
    return observations, rewards, infos


def get_interval_lengths(infos):
    return np.diff([0] + [t + 1 for t, info in enumerate(infos) if info["interval_end"]]).tolist()


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"interval": 2}, [0, 3, 0, -7, 0.5]),
        ({"interval": 1}, [1, 2, -3, -4, 0.5]),
        ({"interval": None}, [0, 0, 0, 0, -3.5]),
        ({"interval": 2, "aggregate": "max"}, [0, 20, 0, -30, 5]),
        ({"interval": 2, "aggregate": "square"}, [0, 4 * 1.5**2, 0, -4 * 3.5**2, 4 * 0.5]),
        ({"interval": 2, "aggregate": np.min}, [0, 1, 0, -4, 0.5]),
        ({"interval": 2, "aggregate": "numpy.min"}, [0, 1, 0, -4, 0.5]),
        ({"interval": 2, "overlap": 1}, [0, 1, 0, 2 - 3, -4 + 0.5]),
        ({"interval": 2, "overlap": 3}, [0, 0, 0, 1, 2 - 3 - 4 + 0.5]),
        ({"interval": 2, "overlap": 3, "aggregate": np.min}, [0, 0, 0, 1, -4]),  # padding is not aggregated
        ({"interval": 3, "overlap": 1, "aggregate": "square"}, [0, 0, 4 * 1.5**2, 0, -4 * (6.5 / 3) ** 2]),
        ({"interval": lambda rng: 3}, [0, 0, 0, 0, -3.5]),
    ],
)
def test_interval_rewards(options, expected, terminates):
    dense = [1, 2, -3, -4, 0.5]
    _, rewards, infos = run_episode(DelayedReward(ScriptedEnv(dense, terminates), **options))
    assert rewards == expected
    assert [info["dense_reward"] for info in infos] == dense
    assert infos[-1]["interval_end"]


def test_zero_interval_reward_ends_the_interval():
    assert get_interval_lengths(run_episode(DelayedReward(ScriptedEnv([1, -1, 0, 0, 2]), 2))[2]) == [2, 2, 1]


@given(
    st.lists(st.integers(-9, 9), min_size=1, max_size=40),
    st.sampled_from([1, 3, 50, (1, 4), [2, 9], None]),
    st.integers(0, 6),
)
def test_monitor_return_equals_dense_return(dense, interval, overlap):
    env = Monitor(DelayedReward(ScriptedEnv(dense), interval, overlap=overlap))
    for _ in range(2):
        assert run_episode(env)[2][-1]["episode"]["r"] == sum(dense)


def test_random_lengths_are_inclusive_and_seeded():
    env = DelayedReward(ScriptedEnv([1] * 300), [2, 4])
    first = get_interval_lengths(run_episode(env, seed=1)[2])
    assert set(first[:-1]) == {2, 3, 4}
    assert (
        first == get_interval_lengths(run_episode(env, seed=1)[2]) != get_interval_lengths(run_episode(env, seed=2)[2])
    )


def test_delay_does_not_change_later_resets():
    dense, delayed = gym.make("Pendulum-v1"), gym.make("DelayedPendulum-v1", interval=(1, 5))
    run_episode(dense), run_episode(delayed)
    np.testing.assert_array_equal(dense.reset()[0], delayed.reset()[0])


def test_mark_intervals():
    rewards = [-1, -1, 5, -1, 0, -1, -1]
    assert get_interval_lengths(run_episode(MarkIntervals(ScriptedEnv(rewards), every=3))[2]) == [3, 3]
    _, actual_rewards, infos = run_episode(
        MarkIntervals(ScriptedEnv(rewards, terminates=True), when=lambda obs, reward, info: reward >= 0)
    )
    assert (get_interval_lengths(infos), actual_rewards) == ([3, 2, 2], rewards)


def test_phase():
    observations = run_episode(IntervalPhase(DelayedReward(ScriptedEnv([1] * 6), 4)))[0]
    assert [obs[1] for obs in observations] == [0, 0.25, 0.5, 0.75, 0, 0.25, 0]
    assert [obs[0] for obs in observations] == list(range(7))
    unmarked_env = IntervalPhase(ScriptedEnv([0, 0, 0, 2, 0]), max_length=2)
    assert [obs[1] for obs in run_episode(unmarked_env)[0]] == [0, 0.5, 1, 1, 0, 0.5]
    dict_env = IntervalPhase(DelayedReward(SignMatchEnv("dict", horizon=3), 2))
    assert [obs["interval_phase"][0] for obs in run_episode(dict_env)[0]] == [0, 0.5, 0, 0]
    assert dict_env.reset()[0] in dict_env.observation_space


@pytest.mark.parametrize("dense_id", DENSE_IDS)
def test_registered_ids(dense_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, rewards, infos = run_episode(gym.make(f"Delayed{dense_id}"))
    assert sum(rewards) == pytest.approx(sum(run_episode(gym.make(dense_id))[1]))
    assert set(get_interval_lengths(infos)[:-1]) <= {20}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_specs_round_trip_and_pass_both_checkers():
    env = gym.make("DelayedPendulum-v1", interval=[3, 7], aggregate="max", overlap=2, phase=True)
    assert run_episode(gym.make(env.spec))[1] == run_episode(env)[1]
    check_env(env)
    gymnasium_check_env(env, skip_render_check=True)


@pytest.mark.parametrize("options", [{}, {"interval": (3, 7), "phase": True, "time_limit": 30}])
@pytest.mark.parametrize("env_id", REGISTERED_IDS)
def test_specs_round_trip_through_json(env_id, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(env_id, **options)
    expected_observations, expected_rewards, _ = run_episode(env)
    for spec, overrides in [(gym.spec(env_id), options), (env.spec, {})]:
        observations, rewards, _ = run_episode(gym.make(EnvSpec.from_json(spec.to_json()), **overrides))
        assert rewards == expected_rewards
        np.testing.assert_array_equal(observations, expected_observations)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda env: DelayedReward(env, 0), "interval must be an integer >= 1, got 0"),
        (lambda env: DelayedReward(env, 2.5), "interval must be an integer >= 1, got 2.5"),
        (lambda env: DelayedReward(env, "20"), "interval .*got '20'"),
        (lambda env: DelayedReward(env, (9, 3)), r"interval must have low <= high, got \(9, 3\)"),
        (lambda env: DelayedReward(env, [0, 3]), r"\[0, 3\].*>= 1, got 0"),
        (lambda env: DelayedReward(env, [1, 2, 3]), r"pair, got \[1, 2, 3\]"),
        (lambda env: DelayedReward(env, lambda rng: 0).reset(), "interval function must be an integer >= 1, got 0"),
        (lambda env: DelayedReward(env, aggregate="mean"), "aggregate 'mean'.*max, square, sum, or a function"),
        (lambda env: DelayedReward(env, aggregate="numpy.maks"), "cannot import 'numpy.maks'"),
        (lambda env: DelayedReward(env, aggregate="numpy.pi"), "aggregate='numpy.pi' must refer to a function"),
        (lambda env: DelayedReward(env, overlap=-1), "overlap must be an integer >= 0, got -1"),
        (lambda env: run_episode(DelayedReward(ScriptedEnv([1, np.nan, 1]))), "reward nan.*finite"),
        (lambda env: MarkIntervals(env), "exactly one"),
        (lambda env: MarkIntervals(env, every=0), "every must be an integer >= 1, got 0"),
        (lambda env: IntervalPhase(env), "max_length=..."),
        (lambda env: IntervalPhase(SignMatchEnv("image"), 5), "FlattenObservation"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build(ScriptedEnv([1]))


def test_point_reach_rewards_and_rendering():
    env = gym.make("PointReach-v0", render_mode="rgb_array")
    observations, rewards, infos = run_episode(env, action=np.float32([1, 0.5]))
    assert len(rewards) == 90
    assert [reward for reward in rewards if reward] == [2 - 10, 4 - 10, 6 - 10, 8 - 10, 9]
    assert infos[-1]["is_success"]
    np.testing.assert_allclose(observations[-1], [0.8, -0.1])
    image = env.render()
    assert image.shape == (400, 400, 3)
    assert image[200, 390].tolist() == [40, 170, 70]  # the target
    assert image[399 - 4 * 20, 4 * 40].tolist() == [220, 60, 50]  # the path, at (40, 20)

    _, rewards, infos = run_episode(env, action=np.float32([3, 0]))  # along the bottom edge, at no more than full speed
    assert (len(rewards), sum(rewards), infos[-1]["is_success"]) == (500, -8 - 6 - 4 - 2 - 21, False)


def test_point_reach_reward_is_the_interval_maximum():
    env = gym.make("PointReach-v0")
    env.reset()
    assert [env.step(np.float32([vx, 0]))[1] for vx in [1] * 10 + [-1] * 10][-1] == 1 - 10


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_point_reach_passes_both_checkers():
    env = gym.make("PointReach-v0", render_mode="rgb_array")
    check_env(env, skip_render_check=False)
    gymnasium_check_env(env, skip_render_check=True)


def test_import_loads_no_optional_dependency():
    code = (
        "import sys, stable_baselines3; before = set(sys.modules); import sb3_delayed.baselines; "
        "print({'rl_zoo3', 'mujoco', 'pandas', 'matplotlib'} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_mark_intervals_keeps_the_flag_on_truncation():
    env = MarkIntervals(gym.make("DelayedPendulum-v1", interval=3, time_limit=7), every=3)
    env.reset(seed=0)
    steps = [env.step(np.zeros(1)) for _ in range(7)]
    assert [info["interval_end"] for *_, info in steps] == [False, False, True] * 2 + [True]
    assert [truncated for *_, truncated, _ in steps] == [False] * 6 + [True]
