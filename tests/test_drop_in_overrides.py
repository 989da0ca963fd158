"""The overrides and hooks that SB3 calls are called by the HC algorithms too, with the same arguments."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from sb3_delayed import HCDQN, HCSAC, HCTD3, HCTQC, DelayedReward, HCCrossQ, IntervalReplayBuffer
from tests.envs import SignMatchEnv, make_pendulum, make_small_model

PAIRS = [(HCSAC, SAC), (HCTD3, TD3), (HCTQC, TQC), (HCCrossQ, CrossQ), (HCDQN, DQN)]
each_pair = pytest.mark.parametrize(("cls", "base_class"), PAIRS)
each_objective = pytest.mark.parametrize("objective", ["spread", "paper"])
STEP_COUNT, UPDATE_COUNT = 18, 6


def make_env(cls, interval=4):
    env = SignMatchEnv(discrete=issubclass(cls, DQN))
    return DelayedReward(env, interval) if interval > 1 else env


def make_model(cls, env=None, **options):
    defaults = {"learning_starts": STEP_COUNT - UPDATE_COUNT, "batch_size": 8, "train_freq": 1}
    return make_small_model(cls, env or make_env(cls), **defaults | options)


def describe_value(value):
    """Return the type and structure of an argument, without the numbers that depend on the rewards."""
    if isinstance(value, (np.ndarray, th.Tensor)):
        return value.dtype, tuple(value.shape)
    if isinstance(value, (list, tuple)):
        return tuple(map(describe_value, value))
    if isinstance(value, dict):
        return tuple((key, describe_value(item)) for key, item in value.items())
    if isinstance(value, th.optim.Optimizer):
        return describe_value(value.param_groups[0]["params"])
    if isinstance(value, ReplayBuffer):
        return ReplayBuffer
    return value if value is None or isinstance(value, (int, str)) else type(value)


def make_recording_class(base_class, names, calls):
    def make_method(name):
        def record_call(self, *args, **kwargs):
            calls.append((name, describe_value(args), describe_value(kwargs)))
            return getattr(super(recording_class, self), name)(*args, **kwargs)

        return record_call

    recording_class = type(base_class.__name__, (base_class,), {name: make_method(name) for name in names})
    return recording_class


def assert_same_calls(record_calls, cls, base_class, objective):
    expected = record_calls(base_class)
    assert len(expected) >= UPDATE_COUNT
    assert record_calls(cls, objective=objective) == expected


@each_pair
@each_objective
def test_algorithm_overrides(cls, base_class, objective):
    def record_calls(cls, **options):
        calls, names = [], ["train", "_update_learning_rate", "_store_transition", "predict", "_sample_action"]
        make_model(make_recording_class(cls, names, calls), **options).learn(STEP_COUNT)
        assert {call[0] for call in calls} == set(names)
        return calls

    assert_same_calls(record_calls, cls, base_class, objective)


@each_pair
@each_objective
def test_policy_overrides(cls, base_class, objective):
    def record_calls(cls, **options):
        calls, names = [], ["_predict", "set_training_mode", "obs_to_tensor"]
        policy = make_recording_class(cls.policy_aliases["MlpPolicy"], names, calls)
        make_model(cls, policy=policy, **options).learn(STEP_COUNT).predict(np.ones(1), deterministic=True)
        assert {call[0] for call in calls} == set(names)
        return calls

    assert_same_calls(record_calls, cls, base_class, objective)


@pytest.mark.parametrize(("cls", "base_class"), [(HCSAC, SAC), (HCDQN, DQN)])
@pytest.mark.parametrize("buffer_class", [ReplayBuffer, IntervalReplayBuffer])
@pytest.mark.parametrize("is_assigned", [False, True])
@each_objective
def test_buffer_overrides(cls, base_class, buffer_class, is_assigned, objective):
    def record_calls(cls, **options):
        calls, names = [], ["sample", "_get_samples", "add"]
        recording_class = make_recording_class(buffer_class if options else ReplayBuffer, names, calls)
        model = make_model(cls, replay_buffer_class=None if is_assigned else recording_class, **options)
        if is_assigned:
            model.replay_buffer = recording_class(100, model.observation_space, model.action_space, "cpu")
        buffer = model.replay_buffer
        assert model.learn(STEP_COUNT).replay_buffer is buffer
        assert {call[0] for call in calls} == set(names)
        return calls

    assert_same_calls(record_calls, cls, base_class, objective)


@pytest.mark.parametrize("cls", [SAC, HCSAC])
@pytest.mark.parametrize(("owner", "name"), [(BaseAlgorithm, "predict"), (SAC.policy_aliases["MlpPolicy"], "predict")])
def test_predict_patched_on_an_sb3_class_is_called(cls, owner, name):
    model = make_model(cls)
    with patch.object(owner, name, lambda *args: (7, None)):
        assert model.predict(np.ones(1)) == (7, None)


@pytest.mark.parametrize("cls", [SAC, HCSAC])
def test_train_mocked_on_the_base_class_is_called(cls):
    with patch.object(SAC, "train") as train:
        make_model(cls).learn(STEP_COUNT)
    assert train.call_count == UPDATE_COUNT


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cls", [SAC, HCSAC])
def test_train_accepts_zero_gradient_steps_on_the_plain_path(cls):
    model = make_model(cls, policy_kwargs={"optimizer_class": th.optim.SGD}).learn(STEP_COUNT)
    model.train(0)
    assert model.logger.name_to_value["train/n_updates"] == UPDATE_COUNT


class OffsetNormalizer(VecNormalize):
    def normalize_reward(self, reward):
        return np.full_like(reward, 3.0)

    def normalize_obs(self, obs):
        return obs + 10


@pytest.mark.parametrize(
    ("cls", "options"), [(SAC, {}), (HCSAC, {"objective": "spread"}), (HCSAC, {"objective": "paper"})]
)
def test_vec_normalize_overrides_apply_to_training_batches(cls, options):
    batches = []

    class RecordingBuffer(ReplayBuffer):
        def sample(self, *args, **kwargs):
            batches.append(super().sample(*args, **kwargs))
            return batches[-1]

    env = OffsetNormalizer(make_vec_env(partial(make_env, cls)))
    make_model(cls, env, replay_buffer_class=RecordingBuffer, **options).learn(STEP_COUNT)
    assert len(batches) == UPDATE_COUNT
    for batch in batches:
        assert (batch.rewards == 3).all()
        assert (th.cat([batch.observations, batch.next_observations]) > 8).all()


def register_module_hooks(model, record, stack):
    for name, module in model.policy.named_modules():
        module.register_forward_hook(lambda module, inputs, output, name=name: record(name, inputs))


def register_parameter_hooks(model, record, stack):
    for name, parameter in model.policy.named_parameters():
        parameter.register_hook(partial(record, name))


def list_optimizers(model):
    networks = [model.policy] if isinstance(model, DQN) else [model.actor, model.critic]
    optimizers = [*(network.optimizer for network in networks), getattr(model, "ent_coef_optimizer", None)]
    return [optimizer for optimizer in optimizers if optimizer is not None]


def register_optimizer_hooks(model, record, stack):
    for optimizer in list_optimizers(model):
        optimizer.register_step_post_hook(record)


def register_global_module_hook(model, record, stack):
    names = {module: name for name, module in model.policy.named_modules()}
    hook = lambda module, inputs, output: record(names[module], inputs) if module in names else None  # noqa: E731
    stack.enter_context(register_module_forward_hook(hook))


def register_global_optimizer_hook(model, record, stack):
    optimizers = list_optimizers(model)
    hook = lambda optimizer, *args: record(optimizer, *args) if optimizer in optimizers else None  # noqa: E731
    stack.enter_context(register_optimizer_step_pre_hook(hook))


@each_pair
@each_objective
@pytest.mark.parametrize(
    "register_hooks",
    [
        register_module_hooks,
        register_parameter_hooks,
        register_optimizer_hooks,
        register_global_module_hook,
        register_global_optimizer_hook,
    ],
)
def test_hooks(cls, base_class, objective, register_hooks):
    def record_calls(cls, **options):
        model, calls = make_model(cls, **options), []
        with ExitStack() as stack:
            register_hooks(model, lambda *args: calls.append(repr(describe_value(args))), stack)
            model.learn(STEP_COUNT)
        return sorted(calls)  # under objective="paper", the entropy coefficient takes its step after the critic

    assert_same_calls(record_calls, cls, base_class, objective)


def apply_spectral_norm(model, function=nn.utils.spectral_norm):
    for critic in (model.critic, model.critic_target):
        function(critic.qf0[2])


def insert_dropout(model):
    model.critic.qf0[1] = model.actor.latent_pi[1] = nn.Dropout(0.5)


def freeze_layers(model):
    model.critic.qf0[0].requires_grad_(False)
    model.actor.mu.requires_grad_(False)


def attach_scheduler(model):
    scheduler = th.optim.lr_scheduler.ExponentialLR(model.critic.optimizer, 0.5)
    model._update_learning_rate = lambda optimizers: scheduler.step() if model._n_updates else None


def compile_networks(model):
    model.policy = th.compile(model.policy, backend="eager")
    model.critic = th.compile(model.critic, backend="eager")


@each_objective
@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize(
    "modify",
    [
        apply_spectral_norm,
        partial(apply_spectral_norm, function=parametrizations.spectral_norm),
        insert_dropout,
        freeze_layers,
        attach_scheduler,
        compile_networks,
    ],
)
def test_modified_networks_train_as_in_sb3_on_a_dense_reward(modify, objective):
    states = []
    for cls, options in [(SAC, {}), (HCSAC, {"objective": objective})]:
        model = make_model(cls, make_env(cls, interval=1), learning_rate=0.01, **options)
        modify(model)
        states.append(model.learn(STEP_COUNT).policy.state_dict())
        assert model._n_updates == UPDATE_COUNT
    assert_close(states[1], states[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_train_override_that_bypasses_equation_8_warns(calls_super, recwarn):
    class CustomTrain(HCSAC):
        def train(self, gradient_steps, batch_size=64):
            self.replay_buffer.sample(batch_size)
            if calls_super:
                super().train(gradient_steps, batch_size)

    make_small_model(CustomTrain, make_pendulum(), objective="paper").learn(34)
    assert any("pass objective='spread'" in str(warning.message) for warning in recwarn) != calls_super
