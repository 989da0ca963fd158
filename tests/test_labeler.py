"""The labels in an algorithm's replay buffer, and the schedule on which they and the reward model are refreshed."""

from copy import deepcopy
from io import BytesIO

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_delayed import HCSAC, DelayedReward, Episode, RewardRedistributor
from tests.envs import ScriptedEnv, SignMatchEnv, get_policy_name, make_pendulum, make_small_model
from tests.histories import RunningMax


def get_true_rewards(buffer):
    return (buffer.observations * buffer.actions)[: buffer.size(), :, 0]


def make_trained_model(env=None, **options):
    """Return a model whose reward model has learned ``SignMatchEnv``."""
    env = env or DelayedReward(SignMatchEnv(), 10)
    return make_small_model(HCSAC, env, learning_starts=600, **options).learn(640)


@pytest.mark.parametrize("history", ["singleton", "pairwise", "gru", RunningMax])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_each_interval_sums_to_its_reward_as_soon_as_it_closes(history, n_envs):
    env = make_vec_env(lambda: make_pendulum(5, 20), n_envs)
    model = make_small_model(HCSAC, env, history=history, buffer_size=60 * n_envs)
    for _ in range(20):
        buffer = model.learn(5 * n_envs, reset_num_timesteps=False).replay_buffer
        actual, expected = (array.reshape(-1, 5, n_envs).sum(1) for array in (buffer.labels, buffer.rewards))
        assert actual == pytest.approx(expected, rel=1e-4)
    assert buffer.labels.all()


def test_short_intervals_are_labeled_at_once_and_observed_once_in_groups():
    model = make_small_model(HCSAC, make_pendulum(5, 20), learning_starts=10**6).learn(1500)
    buffer, redistributor, lags = model.replay_buffer, model.redistributor, []
    for _ in range(40):
        model.learn(5, reset_num_timesteps=False)
        newest = slice(buffer.pos - 5, buffer.pos)
        assert buffer.labels[newest].all()
        assert buffer.labels[newest].sum() == pytest.approx(buffer.rewards[newest].sum(), rel=1e-4)
        lags.append(model.num_timesteps // 5 - redistributor.interval_count)
    assert min(lags) == 0 < max(lags) <= model.num_timesteps / 32 / 5
    assert lags[-1] > 0
    model.train(1, 8)  # H trains only on intervals that it has been scored on
    assert redistributor.interval_count == model.num_timesteps // 5


def test_sample_returns_the_labels_and_trains_nothing():
    model = make_trained_model()
    before = deepcopy(model.get_parameters())
    for _ in range(50):
        batch = model.replay_buffer.sample(64)
        assert_close(batch.rewards, batch.observations * batch.actions, atol=0.1, rtol=0)
    for name in ("history_model", "redistributor.optimizer_state"):
        assert_close(model.get_parameters()[name], before[name], atol=0, rtol=0)


def test_the_sweep_corrects_labels_that_an_early_model_wrote():
    model = make_small_model(HCSAC, DelayedReward(SignMatchEnv(), 10), learning_starts=600, detect_prizes=False).learn(
        600
    )
    errors = [np.abs(model.replay_buffer.labels[:20] - get_true_rewards(model.replay_buffer)[:20]).max()]
    model.train(1, 8)
    errors.append(np.abs(model.replay_buffer.labels[:20] - get_true_rewards(model.replay_buffer)[:20]).max())
    assert errors[0] > 0.5 > 0.1 > errors[1]


def test_the_sweep_returns_to_the_oldest_rows_while_the_buffer_grows():
    model = make_trained_model()
    buffer = model.replay_buffer
    for _ in range(3):
        buffer.labels[:10] = 9
        model.learn(40, reset_num_timesteps=False)
        assert buffer.labels[:10] == pytest.approx(get_true_rewards(buffer)[:10], abs=0.1)


def test_an_assigned_redistributor_is_the_one_that_is_saved():
    model, file = make_small_model(HCSAC, make_pendulum()), BytesIO()
    model.redistributor = RewardRedistributor(model.observation_space, model.action_space, seed=1)
    model.learn(60).save(file)
    actual, expected = (each.redistributor.history_model.state_dict() for each in (HCSAC.load(file), model))
    assert_close(actual, expected)


@pytest.mark.parametrize("history", ["singleton", "gru"])
def test_the_steps_of_an_open_interval_get_the_prediction(history):
    lengths = iter([10] * 60 + [1000])
    env = DelayedReward(SignMatchEnv(horizon=10_000), lambda rng: next(lengths))
    buffer = make_small_model(HCSAC, env, history=history, learning_starts=10**6).learn(700).replay_buffer
    assert not buffer.rewards[600:].any()
    assert buffer.labels[600:696] == pytest.approx(get_true_rewards(buffer)[600:696], abs=0.1)


def test_the_redistributor_returns_what_the_learner_sees_in_the_environments_units():
    env = VecNormalize(make_vec_env(lambda: DelayedReward(SignMatchEnv(scale=1e3), 10)))
    model = make_trained_model(env)
    buffer = model.replay_buffer
    observations = np.concatenate([buffer.observations[620:640, 0], buffer.next_observations[639]])
    episode = Episode(observations, buffer.actions[620:640, 0], buffer.rewards[620:640, 0], terminated=True)
    assert model.redistributor.redistribute_rewards(episode) == pytest.approx(buffer.labels[620:640, 0], abs=30)
    assert model.credit(observations, episode.actions) == pytest.approx(
        1e3 * get_true_rewards(buffer)[620:, 0], abs=100
    )
    assert make_small_model(HCSAC, make_pendulum(), objective="paper").redistributor is None


@pytest.mark.parametrize(("kind", "max_rows"), [("vector", 500), ("image", 80)])
@pytest.mark.parametrize("interval", [4, 100])
def test_the_mean_rows_that_h_reads_per_update_are_bounded(kind, max_rows, interval):
    env = DelayedReward(SignMatchEnv(kind, horizon=100), interval)
    model, row_counts = make_small_model(HCSAC, env, get_policy_name(kind), learning_starts=1000).learn(1000), []
    model.history_model.encoder.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output)))
    model._update_labels(planned_update_count=60)
    assert 0 < sum(row_counts) < 60 * max_rows


def test_a_dense_reward_costs_no_work():
    model = make_small_model(HCSAC, make_pendulum(1)).learn(100)
    assert (model.redistributor.interval_count, model.redistributor.redistributes) == (0, False)
    assert (model.replay_buffer.labels == model.replay_buffer.rewards).all()


def test_a_task_without_any_reward_gets_no_label():
    assert not make_small_model(HCSAC, ScriptedEnv([0] * 7)).learn(60).replay_buffer.labels.any()


def test_reg_coef_zero_gives_the_uniform_split():
    buffer = make_small_model(HCSAC, make_pendulum(5, 20), reg_coef=0).learn(60).replay_buffer
    assert buffer.labels[:60, 0] == pytest.approx(buffer.rewards[4:60:5, 0].repeat(5) / 5)


def test_h_can_be_frozen():
    model = make_small_model(HCSAC, make_pendulum()).learn(40)
    before = deepcopy(model.history_model.requires_grad_(False).state_dict())
    model.train(30, 8)
    assert_close(model.history_model.state_dict(), before)
    model.history_model.requires_grad_(True)
    model.train(30, 8)
    assert (model.history_model.state_dict()["network.terms.0.0.weight"] != before["network.terms.0.0.weight"]).any()


def test_a_trained_model_survives_a_new_buffer():
    file = BytesIO()
    make_trained_model().save(file)
    model = HCSAC.load(file, DelayedReward(SignMatchEnv(), 10), learning_starts=10).learn(40)
    assert model.replay_buffer.labels[:40] == pytest.approx(get_true_rewards(model.replay_buffer), abs=0.1)


def test_a_new_model_learns_from_a_buffer_that_it_is_given():
    model = make_small_model(HCSAC, DelayedReward(SignMatchEnv(), 10), seed=1)
    model.replay_buffer = make_trained_model().replay_buffer
    model.learn(1)
    assert model.credit([[1], [-1], [1]], [[0.8], [0.6]]) == pytest.approx([0.8, -0.6], abs=0.1)
