"""Logged episodes: from a data frame or a Minari dataset, into a redistributor or a replay buffer."""

import io

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed import HCDQN, HCSAC, DelayedReward, Episode, RewardRedistributor, extract_episodes
from sb3_delayed.analysis import plot_credit
from sb3_delayed.data.replay import assign_columns
from tests.envs import SignMatchEnv, compute_match_score, make_small_model

COLUMNS = {
    "episode_column": "user",
    "observation_columns": ["age", "is_member"],
    "action_columns": ["offer"],
    "reward_column": "spend",
}
CLEAN = pd.DataFrame(
    [[0, 30, 1, 2, 0], [0, 31, 0, 0, 0], [0, 32, 1, 1, 7.5], [1, 50, 0, 1, 0], [1, 51, 1, 0, -2]],
    columns=["user", "age", "is_member", "offer", "spend"],
    dtype=float,
)
CSV = """user,age,is_member,offer,spend,note
zoe,30,True,2,,first
al,50,False,1, ,
zoe,31,False,0,,
bot,1,False,9,1,drop this row
al,51,True,0,-2,
zoe,32,True,1,7.5,
"""


def to_lists(episodes):
    return [(e.observations.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in episodes]


def test_a_clean_frame():
    assert to_lists(extract_episodes(CLEAN, **COLUMNS)) == [
        ([[30, 1], [31, 0], [32, 1], [32, 1]], [[2], [0], [1]], [0, 0, 7.5], True),
        ([[50, 0], [51, 1], [51, 1]], [[1], [0]], [0, -2], True),
    ]


@pytest.mark.parametrize(
    "options", [{}, {"dtype": str}, {"dtype": "category"}, {"dtype_backend": "numpy_nullable"}, {"na_filter": False}]
)
def test_a_real_frame_reads_like_a_clean_one(options):
    frame = pd.read_csv(io.StringIO(CSV), **options).query("user != 'bot'")
    original, episodes = frame.copy(), extract_episodes(frame, **COLUMNS)
    assert to_lists(episodes) == to_lists(extract_episodes(CLEAN, **COLUMNS))
    assert [(e.source.episode_id, list(e.source.rows)) for e in episodes] == [("zoe", [0, 2, 5]), ("al", [1, 4])]
    pd.testing.assert_frame_equal(frame, original)


def test_ids_in_the_index_and_integer_labels():
    frame = CLEAN.set_index(["user", CLEAN.index])
    frame[7] = False
    expected = extract_episodes(CLEAN, **COLUMNS, terminated=False)
    assert to_lists(extract_episodes(frame, **COLUMNS, terminated=7)) == to_lists(expected)


def test_a_last_row_without_an_action_is_the_final_observation():
    frame = CLEAN.assign(offer=[2, 0, None, 1, 0], done=[0, 0, 1, 0, 0])
    assert to_lists(extract_episodes(frame, **COLUMNS, terminated="done")) == [
        ([[30, 1], [31, 0], [32, 1]], [[2], [0]], [0, 7.5], True),
        ([[50, 0], [51, 1], [51, 1]], [[1], [0]], [0, -2], False),
    ]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("age", "n/a?", "Column 'age' has 'n/a\\?' in row 'b': expected a number"),
        ("age", np.nan, "Column 'age' has nan in row 'b'"),
        ("spend", "1,5", "Column 'spend' has '1,5' in row 'b'"),
        ("spend", np.inf, "Column 'spend' has inf in row 'b'"),
        ("offer", None, "Column 'offer' has None in row 'b'"),
        ("offer", 3, "Column 'offer' has 3.0 in row 'b', which is outside Discrete"),
        ("offer", 0.5, "Column 'offer' has 0.5 in row 'b'"),
        ("user", None, "Column 'user' has None in row 'b'"),
    ],
)
def test_an_invalid_cell_is_located(column, value, message):
    frame = CLEAN.astype(object).set_axis(list("abcde"))
    frame.loc["b", column] = value
    with pytest.raises(ValueError, match=message):
        RewardRedistributor(spaces.Box(0, 99, (2,)), spaces.Discrete(3)).fit(extract_episodes(frame, **COLUMNS))


def test_an_action_outside_a_box_is_located():
    redistributor = RewardRedistributor(spaces.Box(0, 99, (2,)), spaces.Box(0, 1.9999, (1,)))
    assert redistributor.fit(extract_episodes(CLEAN, **COLUMNS)).interval_count == 2  # 2 is within rounding
    with pytest.raises(ValueError, match=r"Column 'offer' has -1\.0 in row 3"):
        redistributor.fit(extract_episodes(CLEAN.assign(offer=[0, 0, 0, -1, 0]), **COLUMNS))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (CLEAN.rename(columns={"age": "Age "}), "unknown column 'age'. Did you mean 'Age '"),
        (pd.concat([CLEAN, CLEAN["age"]], axis=1), "2 columns named 'age'"),
        (CLEAN.assign(age=pd.Timestamp("2020-01-01")), "Column 'age' has Timestamp"),
        (CLEAN[:0], "no rows"),
    ],
)
def test_an_invalid_frame(frame, message):
    with pytest.raises(ValueError, match=message):
        extract_episodes(frame, **COLUMNS)


def record_episodes(env, count):
    """Return random episodes of a delayed environment, and the true step rewards of each."""
    episodes, step_rewards = [], []
    env.action_space.seed(0)
    for seed in range(count):
        observations, steps, done = [env.reset(seed=seed)[0]], [], False
        while not done:
            obs, reward, terminated, truncated, info = env.step(action := env.action_space.sample())
            observations.append(obs)
            steps.append((action, reward, info["dense_reward"]))
            done = terminated or truncated
        actions, rewards, dense_rewards = zip(*steps, strict=True)
        episodes.append(Episode(observations, actions, rewards, terminated))
        step_rewards.append(dense_rewards)
    return episodes, step_rewards


def test_a_recorded_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = DelayedReward(gym.make("Pendulum-v1", max_episode_steps=20), None)
    episodes, expected = record_episodes(env, 50)
    ends = {"terminations": [False] * 20, "truncations": [False] * 19 + [True]}
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.array(each.observations), actions=np.array(each.actions), rewards=each.rewards, **ends
        )
        for each in episodes
    ]
    minari.create_dataset_from_buffers("pendulum/random-v0", buffers, env)  # Minari's DataCollector would require JAX
    dataset = minari.load_dataset("pendulum/random-v0")

    redistributor = RewardRedistributor(dataset.observation_space, dataset.action_space, seed=0)
    assert redistributor.fit(dataset).interval_count == 50
    actual = [redistributor.redistribute_rewards(episode) for episode in dataset]
    assert np.corrcoef(np.ravel(actual), np.ravel(expected))[0, 1] > 0.98
    model = make_small_model(HCSAC, "DelayedPendulum-v1", buffer_size=1000)
    model.add_episodes(dataset)
    assert model.replay_buffer.rewards.sum() == pytest.approx(np.sum(expected), rel=1e-5)


def test_the_progress_bar_and_the_plots(capsys):
    env = DelayedReward(SignMatchEnv(), None)
    episodes, redistributor = record_episodes(env, 10)[0], RewardRedistributor(env.observation_space, env.action_space)
    report = redistributor.fit(iter(episodes), progress_bar=True)
    assert "Fitting" in capsys.readouterr().err
    assert "too few intervals to trust" in str(report)
    expected = redistributor.redistribute_rewards(episodes[0])
    for result in (report, expected):
        assert plot_credit(result).lines[0].get_ydata().tolist() == expected.tolist()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 4))
def test_each_step_is_assigned_once_and_in_order(lengths, column_count):
    stops = np.cumsum(lengths)
    rows, counts = assign_columns(list(map(slice, stops - lengths, stops, strict=True)), column_count)
    assert sorted(rows[np.arange(len(rows))[:, None] < counts]) == list(range(stops[-1]))
    assert np.isin(rows[0], stops - lengths).all()
    assert ((np.diff(rows, axis=0) == 1) | np.isin(rows[:-1] + 1, stops)).all()


@pytest.mark.parametrize(("n_envs", "kind"), [(1, "vector"), (3, "vector"), (2, "multi-discrete")])
def test_added_episodes_are_labeled_and_counted_once(n_envs, kind):
    def make_env():
        return DelayedReward(SignMatchEnv(kind, horizon=20), None)

    episodes = record_episodes(make_env(), 40)[0] + record_episodes(DelayedReward(SignMatchEnv(kind, 7), None), 1)[0]
    model = make_small_model(HCSAC, make_vec_env(make_env, n_envs), buffer_size=1000)
    model.add_episodes(episodes)
    for _ in range(40):
        model.train(5, batch_size=8)
    buffer = model.replay_buffer
    expected = (np.where(buffer.observations > 0, 1, -1)[..., :1] * buffer.actions)[: buffer.pos, :, 0]
    assert model.redistributor.interval_count == 41
    assert buffer.labels[: buffer.pos] == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(("cls", "kind"), [(HCSAC, "vector"), (HCDQN, "vector"), (HCDQN, "discrete")])
def test_training_from_episodes_alone(cls, kind):
    def train_and_score(sign):
        logged_env = DelayedReward(SignMatchEnv(kind, scale=sign, discrete=cls is HCDQN), None)
        model = make_small_model(
            cls, SignMatchEnv(kind, discrete=cls is HCDQN), gamma=0.0, learning_rate=0.01, buffer_size=1000
        )
        model.add_episodes(record_episodes(logged_env, 40)[0])
        model.train(300, batch_size=32)
        return compute_match_score(model, kind)

    assert train_and_score(1) > 0.5 > train_and_score(-1)  # the control's log has the opposite rewards


def test_values_propagate_along_a_logged_chain():
    env = SignMatchEnv(discrete=True)
    env.observation_space = spaces.Discrete(4)
    model = make_small_model(HCDQN, env, gamma=0.9, learning_rate=0.01, target_update_interval=40)
    model.add_episodes([Episode([0, 1, 2, 3], [1, 1, 1], [0, 0, 1], terminated=True)])
    model.train(300, batch_size=16)
    assert model.q_net(th.arange(3))[:, 1].tolist() == pytest.approx([0.81, 0.9, 1], abs=0.05)


def test_added_episodes_give_the_statistics_that_vecnormalize_would_collect():
    def make_normalizer():
        return VecNormalize(make_vec_env("DelayedPendulum-v1", seed=0))

    episode, expected, actual = (
        record_episodes(gym.make("DelayedPendulum-v1"), 1)[0][0],
        make_normalizer(),
        make_normalizer(),
    )
    expected.reset()
    for action in episode.actions:
        expected.step(action[None])
    make_small_model(HCSAC, actual, buffer_size=200).add_episodes([episode])
    assert actual.obs_rms.var == pytest.approx(expected.obs_rms.var, rel=0.05)
    assert actual.ret_rms.var == pytest.approx(expected.ret_rms.var, rel=1e-3)


@pytest.mark.parametrize("kind", ["image", "dict"])
def test_added_episodes_equal_collected_ones(kind):
    env = DelayedReward(SignMatchEnv(kind, horizon=6), 4)
    episode = record_episodes(env, 1)[0][0]
    model = make_small_model(HCSAC, env, policy="CnnPolicy" if kind == "image" else "MultiInputPolicy")
    model.add_episodes([episode])
    buffer = model.learn(6).replay_buffer  # seed 0 gives the same observations
    buffer.synchronize()
    for array in [*(buffer.observations.values() if kind == "dict" else [buffer.observations]), buffer.dones]:
        assert array[:6].tolist() == array[6:12].tolist()
    assert buffer.index.offsets[:12].tolist() == [0, 1, 2, 3, 0, 1] * 2


def test_episodes_that_are_invalid_or_do_not_fit_change_nothing():
    model = make_small_model(HCSAC, SignMatchEnv(), buffer_size=50)
    episodes = record_episodes(DelayedReward(SignMatchEnv(), None), 3)[0]
    with pytest.raises(ValueError, match="need 60 steps of the replay buffer, which holds 50"):
        model.add_episodes(episodes)
    episodes[1].actions[4] = 2
    with pytest.raises(ValueError, match=r"Episode 1: actions has \[2\.\] at step 4"):
        model.add_episodes(episodes[:2])
    with pytest.raises(TypeError, match="extract_episodes"):
        model.add_episodes(CLEAN)
    assert model.replay_buffer.size() == 0
