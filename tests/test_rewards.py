"""Zero, sparse, immediate and large rewards, and the credit that H assigns."""

import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed import HCDQN, HCSAC, DelayedReward
from sb3_delayed.baselines import IRCR, RRD, TrajectorySAC
from sb3_delayed.baselines.ircr import compute_uniform_rewards
from tests.envs import ScriptedEnv, SignMatchEnv, get_policy_name, make_pendulum, make_small_model
from tests.reference import get_full_batch, get_stored_indices

END = {"interval_end": np.True_}


@pytest.mark.parametrize(
    ("env", "interval_rewards", "uniform_rewards"),
    [
        (ScriptedEnv([0, 0, 0, 4], infos={2: END, 4: END}), [0, 0, 4, 4], [0, 0, 2, 2]),
        (ScriptedEnv([-1, -2, -1, 8], infos={1: {"interval_end": np.False_}, 4: END}), [8] * 4, [1, 0, 1, 2]),
        (ScriptedEnv([0, 0, 0, 6], terminates=True), [6] * 4, [1.5] * 4),
        (ScriptedEnv([0, 0, 0, 0], terminates=True), [0] * 4, [0] * 4),
        (ScriptedEnv([0, 3, 0, 0]), [3, 3, None, None], [1.5, 1.5, 0, 0]),
    ],
    ids=["zero at an end", "immediate rewards", "terminal only", "all zero", "sparse"],
)
def test_interval_and_uniform_reward_of_each_step(env, interval_rewards, uniform_rewards):
    buffer = make_small_model(HCSAC, env).learn(40).replay_buffer
    histories, flat = get_full_batch(buffer).histories, np.arange(40)
    actual = np.where(histories.has_reward, histories.interval_rewards, None).flatten().tolist()
    assert actual == interval_rewards * 10
    assert compute_uniform_rewards(buffer, flat, None).tolist() == uniform_rewards * 10


@pytest.mark.parametrize(
    ("cls", "options"), [(HCSAC, {}), (HCSAC, {"objective": "paper"}), (IRCR, {}), (RRD, {}), (TrajectorySAC, {})]
)
def test_training_starts_before_any_interval_closes(cls, options):
    model = make_small_model(cls, ScriptedEnv([0] * 49 + [1], terminates=True), **options)
    for steps in (45, 15):
        before = model.policy.parameters_to_vector()
        after = model.learn(steps, reset_num_timesteps=False).policy.parameters_to_vector()
        assert np.isfinite(after).all()
        assert (after != before).any()
        assert np.isfinite(list(model.logger.name_to_value.values())).all()


def test_labels_are_zero_until_a_reward_is_received():
    model = make_small_model(HCSAC, ScriptedEnv([0] * 7)).learn(60)
    assert not model.replay_buffer.sample(32).rewards.any()


@pytest.mark.filterwarnings("ignore:objective='paper'")
def test_padding_is_bounded_for_lengths_from_one_to_thousands():
    lengths = iter([2500, *[1] * 500, *[30] * 20, 10_000])
    env = DelayedReward(SignMatchEnv(horizon=10_000), lambda rng: next(lengths))
    model, rows = make_small_model(HCSAC, env, buffer_size=5000, learning_starts=3600, objective="paper"), []
    model.history_model.encoder.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    model.learn(3620)
    assert len(rows) == 20
    assert max(rows) < 3500  # padding to the longest would take 80,000


@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_h_learns_large_rewards_in_their_own_units_under_vecnormalize(objective):
    env = VecNormalize(make_vec_env(lambda: DelayedReward(SignMatchEnv(scale=1e4), 5)), clip_reward=0.1)
    options = {"objective": objective, "reg_coef": 5.0, "learning_rate": 3e-3, "learning_starts": 1000}
    model = make_small_model(HCSAC, env, **options).learn(1400)
    signs, actions = np.array([[1], [-1], [1], [-1], [1], [1]]), np.array([[0.8], [0.5], [-0.6], [-0.9], [0]])
    assert model.credit(signs, actions) == pytest.approx(1e4 * (signs[:5] * actions)[:, 0], abs=2500)
    if objective == "paper":
        assert model.logger.name_to_value["train/history_explained_variance"] > 0.8


@pytest.mark.parametrize("cls", [HCSAC, HCDQN])
@pytest.mark.parametrize("kind", SignMatchEnv.SPACES)
def test_credit_matches_the_history_values_of_training(cls, kind):
    env = DelayedReward(SignMatchEnv(kind, discrete=cls is HCDQN), 4)
    model = make_small_model(
        cls, env, get_policy_name(kind), objective="paper", history="pairwise", learning_starts=8
    ).learn(12)
    buffer = model.replay_buffer
    histories = buffer.get_history_batch(get_stored_indices(buffer)[:4], None, 0.9, 1, 0).histories
    expected = np.diff(model.history_model(histories).detach().flatten()[:5])
    if kind == "dict":
        observations = {key: array[:5, 0] for key, array in buffer.observations.items()}
        observations |= {"b": observations["b"][:, 0], "c": observations["c"].transpose(0, 2, 3, 1)}
    else:
        observations = buffer.observations[:5, 0].reshape(5, *model.observation_space.shape)
    assert model.credit(observations, buffer.actions[:4, 0]) == pytest.approx(expected, abs=1e-5)


def test_credit_takes_actions_as_the_environment_does():
    model = make_small_model(HCSAC, make_pendulum(), objective="paper")
    observations, actions = np.float32([[1, 0, 2], [0, 1, -3], [0, 0, 0]]), np.float32([[2], [-1]])
    steps = th.tensor([[1, 0, 2, 1], [0, 1, -3, -0.5]])  # Pendulum's torque runs from -2 to 2
    expected = model.history_model.network.terms[0](steps).detach()[:, 0]
    assert model.credit(observations, actions) == pytest.approx(expected.numpy(), abs=1e-6)
    with pytest.raises(ValueError, match="2 observations and 2 actions"):
        model.credit(observations[:2], actions)


def test_paper_objective_warns_when_it_samples_a_long_interval():
    model = make_small_model(HCSAC, make_pendulum(5000, 200), objective="paper", learning_starts=97)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.learn(100)
    with pytest.warns(UserWarning, match="over 100 steps: pass objective='spread'"):
        model.learn(1, reset_num_timesteps=False)
