"""What users do to environments and replay buffers works as in SB3, and rewards are still redistributed."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DDPG, DQN, PPO, SAC
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from torch import nn
from torch.testing import assert_close

from sb3_delayed import HCDQN, HCSAC, DelayedReward, OffPolicyRedistributionMixin
from sb3_delayed.baselines import LIRPG, RUDDER
from tests.envs import IndexedEnv, SignMatchEnv, make_small_model

INTERVAL = 4
SYNTHETIC = 9.0  # the observation of every transition that a test adds


def make_env(discrete=False, horizon=20):
    return DelayedReward(SignMatchEnv(horizon=horizon, discrete=discrete), INTERVAL)


def make_model(cls, env=None, **options):
    if issubclass(cls, PPO):
        return cls("MlpPolicy", env, n_steps=20, batch_size=20, n_epochs=1, device="cpu", **{"seed": 0} | options)
    if issubclass(cls, OffPolicyRedistributionMixin):
        options = {"detect_prizes": False} | options
    return make_small_model(cls, env or make_env(), **{"train_freq": INTERVAL, "batch_size": 8} | options)


class StepCallback(BaseCallback):
    """Calls ``function(model)`` at every step, and stops training if that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def assert_redistributed(buffer, step_count):
    """Check the rows that came from ``make_env``, of which there must be ``step_count``."""
    rows = np.flatnonzero(np.abs(buffer.observations[: buffer.size(), 0, 0]) == 1)
    assert len(rows) == step_count
    rewards, labels = (array[rows, 0].reshape(-1, INTERVAL) for array in (buffer.rewards, buffer.labels))
    assert (rewards[:, :-1] == 0).all()
    assert (labels != 0).all()
    np.testing.assert_allclose(labels.sum(axis=1), rewards[:, -1], atol=1e-5)


# Environments.


class RecordingVecEnv(DummyVecEnv):
    """Records each call of a method of ``VecEnv``, and each lookup of a missing attribute."""

    def __init__(self):
        self.calls = []
        super().__init__([make_env])

    def __getattribute__(self, name):
        if callable(getattr(VecEnv, name, None)) and not name.startswith("_"):
            self.calls.append(name)
        return super().__getattribute__(name)

    def __getattr__(self, name):
        self.calls.append(name)
        raise AttributeError(name)


@pytest.mark.parametrize(
    ("cls", "base_class", "options"),
    [(HCSAC, SAC, {}), (HCSAC, SAC, {"objective": "paper"}), (RUDDER, PPO, {}), (LIRPG, PPO, {})],
)
def test_vec_env_receives_the_calls_that_sb3_makes(cls, base_class, options):
    expected, actual = RecordingVecEnv(), RecordingVecEnv()
    make_model(base_class, expected).learn(40).learn(20, reset_num_timesteps=False)
    make_model(cls, actual, **options).learn(40).learn(20, reset_num_timesteps=False)
    assert expected.calls.count("step") == 60
    assert actual.calls == expected.calls


class NativePool:
    """A batched environment that is no ``VecEnv``, and whose other attributes cannot be read."""

    num_envs, observation_space, action_space = 1, SignMatchEnv().observation_space, SignMatchEnv.action_space
    unwrapped = property(lambda self: self)

    def __getattr__(self, name):
        raise NotImplementedError(name)


class PoolAdapter(VecEnvWrapper):
    def __init__(self):
        self.venv, self.env, self.num_envs = NativePool(), make_env(), 1
        self.observation_space, self.action_space = NativePool.observation_space, NativePool.action_space

    def seed(self, seed=None):
        self.env.reset(seed=seed)

    def reset(self):
        return self.env.reset()[0][None]

    def step_async(self, actions):
        self.action = actions[0]

    def step_wait(self):
        obs, reward, done, _, info = self.env.step(self.action)
        info["terminal_observation"] = obs
        return self.reset() if done else obs[None], np.float32([reward]), np.array([done]), [info]


@pytest.mark.parametrize("cls", [SAC, PPO, HCSAC, RUDDER, LIRPG])
def test_adapter_without_get_attr_has_attr_or_reset_infos(cls):
    model = make_model(cls, PoolAdapter()).learn(40)
    assert model.num_timesteps == 40 and model._n_updates > 0
    if cls is HCSAC:
        assert_redistributed(model.replay_buffer, 40)


@pytest.mark.parametrize("cls", [SAC, HCSAC, RUDDER, LIRPG])
def test_environment_is_left_as_found_and_its_copy_is_independent(cls):
    env = make_vec_env(IndexedEnv)
    env.step_async(np.zeros((1, 1)))  # creates the attribute "actions"
    make_model(PPO, env).learn(1)
    layers = [env, env.envs[0], env.envs[0].unwrapped]
    expected = [(type(layer), set(vars(layer))) for layer in layers]
    make_model(cls, env).learn(40)
    assert [(type(layer), set(vars(layer))) for layer in layers] == expected
    copy, episode = deepcopy(env), layers[-1].episode
    copy.reset()
    assert (layers[-1].episode, copy.envs[0].unwrapped.episode) == (episode, episode + 1)


# Sampling.


@pytest.mark.parametrize("is_above_mixin", [True, False])
def test_overridden_train_receives_redistributed_rewards(is_above_mixin):
    class RecordingTrainer:
        def train(self, gradient_steps, batch_size):
            self.batch = self.replay_buffer.sample(64)

    class RecordingDQN(RecordingTrainer, DQN):
        pass

    def compute_error(cls):
        batch = make_model(cls, make_env(discrete=True), exploration_final_eps=1.0).learn(600).batch
        return (batch.rewards - batch.observations * (2 * batch.actions - 1)).abs().mean()

    bases = (RecordingTrainer, HCDQN) if is_above_mixin else (OffPolicyRedistributionMixin, RecordingDQN)
    assert compute_error(RecordingDQN) > 0.7
    assert compute_error(type("Redistributing", bases, {})) < 0.2


@pytest.mark.parametrize(("base_class", "objective"), [(DDPG, "spread"), (DDPG, "paper"), (QRDQN, "spread")])
def test_mixin_on_another_base_algorithm(base_class, objective, tmp_path):
    cls, discrete = type("Mixed", (OffPolicyRedistributionMixin, base_class), {}), base_class is QRDQN
    expected = make_model(base_class, SignMatchEnv(discrete=discrete), learning_rate=0.01).learn(48)
    actual = make_model(cls, SignMatchEnv(discrete=discrete), learning_rate=0.01, objective=objective).learn(48)
    assert_close(actual.policy.state_dict(), expected.policy.state_dict(), atol=2e-5, rtol=1e-4)
    if objective == "spread":
        assert_redistributed(make_model(cls, make_env(discrete)).learn(48).replay_buffer, 48)
    actual.save(tmp_path / "model.zip")
    assert_close(cls.load(tmp_path / "model.zip").policy.state_dict(), actual.policy.state_dict())


class StandaloneBuffer(ReplayBuffer):
    """Reads and writes the arrays itself, as a buffer with extra columns does."""

    def add(self, obs, next_obs, action, reward, done, infos):
        arrays = self.observations, self.next_observations, self.actions, self.rewards, self.dones
        for array, value in zip(arrays, (obs, next_obs, action, reward, done), strict=True):
            array[self.pos] = value
        self.pos += 1

    def _get_samples(self, batch_inds, env=None):
        self.rows = batch_inds
        arrays = self.observations[:, 0], self.actions[:, 0], self.next_observations[:, 0], self.dones, self.rewards
        return ReplayBufferSamples(*(self.to_torch(array[batch_inds]) for array in arrays))


def test_buffer_that_reads_and_writes_its_arrays_samples_labels():
    buffer = make_model(HCSAC, replay_buffer_class=StandaloneBuffer).learn(40).replay_buffer
    assert_redistributed(buffer, 40)
    assert_close(buffer.sample(32).rewards.numpy(), buffer.labels[buffer.rows])


def test_buffer_that_reads_its_arrays_trains_equation_8_as_one_that_calls_super():
    expected, actual = (
        make_model(HCSAC, objective="paper", replay_buffer_class=cls, learning_rate=0.01).learn(40).history_model
        for cls in (None, StandaloneBuffer)
    )
    assert_close(actual.state_dict(), expected.state_dict())


def test_buffer_that_hides_its_environment_indices_is_refused_under_equation_8():
    model = make_model(HCSAC, make_vec_env(make_env, 2), objective="paper", replay_buffer_class=NonCooperativeBuffer)
    with pytest.raises(ValueError, match=r"does not return the rows of one call of super\(\)._get_samples"):
        model.learn(40)


class NonCooperativeBuffer(ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        return ReplayBuffer._get_samples(self, batch_inds, env)


class LookaheadBuffer(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.n_steps, self.gamma = 3, 0.5

    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=samples.rewards * self.n_steps * self.gamma)


@pytest.mark.parametrize("objective", ["spread", "paper"])
@pytest.mark.parametrize("buffer_class", [LookaheadBuffer, partial(NStepReplayBuffer, n_steps=3, gamma=0.5)])
def test_assigned_buffer_keeps_its_own_n_steps_and_gamma(buffer_class, objective):
    states = []
    for cls, options in [(SAC, {}), (HCSAC, {"objective": objective})]:
        model = make_model(cls, SignMatchEnv(), learning_rate=0.01, **options)
        model.replay_buffer = buffer = buffer_class(100, model.observation_space, model.action_space, "cpu")
        states.append(model.learn(48).policy.state_dict())
        assert (buffer.n_steps, buffer.gamma) == (3, 0.5)
    assert_close(states[1], states[0], atol=2e-5, rtol=1e-4)


def test_buffer_with_a_reserved_attribute_is_refused():
    with pytest.raises(ValueError, match=r"LabeledBuffer has the attributes \['labels'\]"):
        make_model(HCSAC, replay_buffer_class=type("LabeledBuffer", (ReplayBuffer,), {"labels": []}))


# Writing.


@pytest.mark.parametrize(("cls", "options"), [(SAC, {}), (HCSAC, {}), (HCSAC, {"objective": "paper"})])
def test_rows_written_into_the_arrays_are_trained_on_with_the_collected_rows(cls, options):
    model, observations = make_model(cls, **options), []
    buffer = model.replay_buffer
    buffer.observations[:40] = buffer.next_observations[:40] = SYNTHETIC
    buffer.rewards[:40], buffer.pos = 2.0, 40
    model.learn(40).critic_target.register_forward_pre_hook(lambda module, inputs: observations.append(inputs[0]))
    model.train(2, 256)
    assert (th.cat(observations) == SYNTHETIC).float().mean() == pytest.approx(0.5, abs=0.1)
    batch = buffer.sample(64)
    assert (batch.rewards[batch.observations == SYNTHETIC] == 2).all()
    if cls is HCSAC and not options:
        assert_redistributed(buffer, 40)


def test_rewards_written_into_the_buffer_are_redistributed():
    model = make_model(HCSAC).learn(40)
    model.replay_buffer.rewards[INTERVAL - 1 : 40 : INTERVAL] += 100
    model.learn(8, reset_num_timesteps=False)
    assert_redistributed(model.replay_buffer, 48)
    assert (model.replay_buffer.labels[:40].reshape(-1, INTERVAL).sum(axis=1) > 90).all()


def add_synthetic_transition(add):
    obs = np.full((1, 1), SYNTHETIC, np.float32)
    add(obs, obs + 1, np.zeros((1, 1)), np.float32([2]), np.array([False]), [{}])


def store_synthetic_transition(model, store):
    last_obs, model._last_obs = model._last_obs, np.full((1, 1), SYNTHETIC, np.float32)
    add_synthetic_transition(lambda obs, next_obs, action, *rest: store(model.replay_buffer, action, next_obs, *rest))
    model._last_obs = last_obs


class AugmentingBuffer(ReplayBuffer):
    def add(self, *args):
        super().add(*args)
        add_synthetic_transition(super().add)


class AugmentingSAC(HCSAC):
    def _store_transition(self, *args):
        super()._store_transition(*args)
        store_synthetic_transition(self, super()._store_transition)


@pytest.mark.parametrize(
    ("cls", "buffer_class", "on_step"),
    [
        (HCSAC, None, lambda model: add_synthetic_transition(model.replay_buffer.add)),
        (HCSAC, None, lambda model: store_synthetic_transition(model, model._store_transition)),
        (HCSAC, AugmentingBuffer, lambda model: None),
        (AugmentingSAC, None, lambda model: None),
    ],
    ids=["callback add", "callback _store_transition", "buffer add", "overridden _store_transition"],
)
def test_transitions_added_at_every_step_leave_the_collected_intervals_whole(cls, buffer_class, on_step):
    model = make_model(cls, replay_buffer_class=buffer_class).learn(40, StepCallback(on_step))
    buffer = model.replay_buffer
    assert [episode["l"] for episode in model.ep_info_buffer] == [20, 20]
    assert_redistributed(buffer, 40)
    assert buffer.labels[buffer.observations[..., 0] == SYNTHETIC].tolist() == [2] * 40


def test_steps_collected_into_another_buffer_break_the_trajectory():
    model = make_model(HCSAC, IndexedEnv(), train_freq=1).learn(2)
    other = ReplayBuffer(10, model.observation_space, model.action_space, "cpu")
    callback = model._init_callback(StepCallback(lambda model: False))
    model.collect_rollouts(model.env, callback, model.train_freq, other)
    buffer = model.learn(2, reset_num_timesteps=False).replay_buffer
    buffer.synchronize()
    assert other.observations[: other.pos, 0, 2].tolist() == [2]
    assert buffer.observations[: buffer.pos, 0, 2].tolist() == [0, 1, 3, 4]
    assert buffer.index.trajectory_offsets[:4].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["raw", "normalized"])
@pytest.mark.parametrize("stop_step", [12, 20])
def test_callback_that_stops_on_a_rewarded_step_loses_nothing(wrap, stop_step):
    make_warmup_model = lambda cls: make_model(  # noqa: E731
        cls, wrap(make_vec_env(make_env)), learning_starts=100, train_freq=1
    )
    expected = make_warmup_model(SAC).learn(32).replay_buffer
    model = make_warmup_model(HCSAC).learn(32, StepCallback(lambda model: model.num_timesteps < stop_step))
    assert_redistributed(model.replay_buffer, stop_step)
    actual = model.learn(32 - stop_step, reset_num_timesteps=False).replay_buffer
    assert_redistributed(actual, 32)
    for name in ("observations", "actions", "rewards", "dones"):
        assert_close(getattr(actual, name), getattr(expected, name))


# Small buffers and batches.


@pytest.mark.parametrize(("cls", "options"), [(SAC, {}), (HCSAC, {}), (HCSAC, {"objective": "paper"})])
@pytest.mark.parametrize("interval", [INTERVAL, 30])
def test_episode_longer_than_the_buffer(cls, options, interval):
    model = make_model(cls, DelayedReward(SignMatchEnv(horizon=60), interval), buffer_size=10, **options)
    initial = model.policy.parameters_to_vector()
    change = model.learn(68).policy.parameters_to_vector() - initial
    assert model._n_updates == 10
    assert np.isfinite(change).all() and change.any()


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 1)
        self.normalization = nn.BatchNorm1d(1)

    def forward(self, obs):
        return self.normalization(obs)


@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_batch_norm_in_the_history_extractor_accepts_one_row(objective):
    policy_kwargs = {"features_extractor_class": BatchNormExtractor}
    model = make_model(HCSAC, policy_kwargs=policy_kwargs, objective=objective, learning_starts=0, train_freq=1)
    encoder = model.learn(48).history_model.encoder  # the first update has a buffer of one row
    assert encoder.features_extractor.normalization.num_batches_tracked > 0
    assert encoder.train()(th.ones(1, 1), th.ones(1, 1)).isfinite().all()
    assert encoder.features_extractor.training
