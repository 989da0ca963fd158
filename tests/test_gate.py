"""The gate of the accelerated path: what it accepts, that the results then match, and what it refuses."""

import re
import subprocess
import sys
from contextlib import ExitStack
from copy import deepcopy
from functools import partial, wraps
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TQC, CrossQ
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.tqc import policies as tqc_policies
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.sac import policies as sac_policies
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.utils import parametrizations, prune
from torch.optim import Adam
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close

import sb3_delayed
from sb3_delayed import HCDQN, HCSAC, HCTD3, HCTQC, DelayedReward, HCCrossQ
from sb3_delayed.accelerated import can_accelerate, unroll_gru
from sb3_delayed.accelerated.gate import PRIVATE_APIS, SUPPORTED_CLASSES
from sb3_delayed.hc.singleton import start_singleton_pass
from sb3_delayed.learners.accelerated_operations import AcceleratedOperations
from tests.envs import SignMatchEnv, get_policy_name, make_small_model

BASE_CLASSES = {HCSAC: SAC, HCTD3: TD3, HCTQC: TQC, HCCrossQ: CrossQ, HCDQN: DQN}


def make_model(cls, kind="vector", activation=nn.ReLU, net_arch=(16, 16), **options):
    # A large epsilon, because Adam otherwise amplifies the rounding errors in gradients that are nearly zero.
    policy_kwargs = {"activation_fn": activation, "net_arch": list(net_arch), "optimizer_kwargs": {"eps": 1e-2}}
    env = SignMatchEnv(kind, discrete=issubclass(cls, DQN))
    defaults = {"learning_starts": 10, "batch_size": 8, "buffer_size": 50, "train_freq": 1, "learning_rate": 0.01}
    return make_small_model(cls, env, get_policy_name(kind), policy_kwargs=policy_kwargs, **defaults | options)


def is_accelerated(model):
    return isinstance(model._select_operations(model._get_learner()), AcceleratedOperations)


def make_layer_norm():
    return nn.LayerNorm(16)


ACCEPTED_MODELS = [
    *((cls, "vector", nn.ReLU) for cls in BASE_CLASSES),
    *((cls, kind, nn.ReLU) for cls in (HCSAC, HCTD3, HCTQC, HCDQN) for kind in ("image", "dict")),
    *((HCSAC, "vector", cls) for cls in (nn.Tanh, nn.GELU, nn.ELU, nn.Hardtanh, nn.Identity, make_layer_norm)),
    (HCTD3, "vector", make_layer_norm),
    (HCDQN, "vector", nn.GELU),
]


def assert_same_as_base_class(cls, modify, kind="vector", activation=nn.ReLU, **options):
    results = []
    for each in (BASE_CLASSES[cls], cls):
        model = make_model(each, kind, activation, **options)
        modify(model)
        initial = model.policy.parameters_to_vector()
        model.learn(16)
        assert np.abs(model.policy.parameters_to_vector() - initial).max() > 1e-3
        results.append((model.policy.state_dict(), model.predict(model._last_obs)[0]))
    assert_close(results[1], results[0], atol=2e-5, rtol=1e-4)
    return model


@pytest.mark.parametrize(("cls", "kind", "activation"), ACCEPTED_MODELS)
def test_accepted_model_matches_its_base_class(cls, kind, activation):
    assert is_accelerated(assert_same_as_base_class(cls, lambda model: None, kind, activation))


@pytest.mark.parametrize("cls", [HCSAC, HCTD3])
@pytest.mark.parametrize("onednn", {False, th.backends.mkldnn.is_available()})
def test_wide_actions_and_large_batches_match_the_base_class(cls, onednn, monkeypatch):
    monkeypatch.setattr("sb3_delayed.accelerated.kernels.PREFER_ONEDNN", onednn)
    monkeypatch.setattr(SignMatchEnv, "action_space", spaces.Box(-1, 1, (40,), np.float32))
    assert is_accelerated(assert_same_as_base_class(cls, lambda model: None, net_arch=[256, 64], batch_size=512))


def test_accepted_model_with_sde_matches_its_base_class():
    assert is_accelerated(assert_same_as_base_class(HCSAC, lambda model: None, use_sde=True))


@pytest.mark.parametrize("max_grad_norm", [0.01, 100])
def test_accepted_dqn_clips_as_its_base_class(max_grad_norm):
    assert is_accelerated(assert_same_as_base_class(HCDQN, lambda model: None, max_grad_norm=max_grad_norm))


def test_accepted_crossq_matches_its_base_class_after_the_warmup():
    def end_warmup(model):
        for module in model.policy.modules():
            if isinstance(module, BatchRenorm1d):
                module.warmup_steps = 0

    assert is_accelerated(assert_same_as_base_class(HCCrossQ, end_warmup, batch_size=32))


@pytest.mark.parametrize("cls", BASE_CLASSES)
def test_both_paths_agree_on_equation_8(cls):
    results = []
    for is_hooked in (False, True):
        model = make_model(cls, objective="paper", reg_coef=3.0)
        model.set_env(DelayedReward(SignMatchEnv(discrete=cls is HCDQN), 3))
        model.set_random_seed(0)
        if is_hooked:
            model.policy.register_forward_hook(lambda *arguments: None)
        assert is_accelerated(model.learn(16)) != is_hooked
        results.append((model.policy.state_dict(), model.history_model.state_dict()))
    assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("overlap", "n_steps"), [(0, 1), (2, 1), (1, 3)])
def test_the_fused_singleton_matches_its_modules(overlap, n_steps):
    env = DelayedReward(SignMatchEnv(horizon=150), (1, 90))  # several blocks of sequences, and an open interval
    model = make_small_model(HCSAC, env, objective="paper", overlap=overlap, n_steps=n_steps, learning_starts=990)
    critic = model.learn(1000)._history_critic
    histories, weights = model._sample_histories(256).histories, th.randn(256, 1)
    assert len(histories.shapes) > 1
    assert 0 < histories.has_reward.mean() < 1
    results = []
    fused = start_singleton_pass(critic.model, critic.target, histories)
    for terms in (fused.attach_to_graph(), critic._compute_terms(histories)):
        results.append((terms, th.autograd.grad((terms[0] * weights).sum() + 3 * terms[1], critic.model.parameters())))
    assert_close(*results, atol=1e-3, rtol=1e-4)
    for module in (critic.model, critic.model.network, critic.target.encoder, critic.target.network.terms[0]):
        with module.register_forward_hook(ignore_arguments):
            assert start_singleton_pass(critic.model, critic.target, histories) is None


def test_accepted_gru_cell_matches_its_forward():
    th.manual_seed(0)
    cell, inputs, state = nn.GRUCell(3, 4), th.randn(5, 2, 3), None
    assert can_accelerate([cell])
    outputs = unroll_gru(cell, inputs), th.stack([state := cell(step, state) for step in inputs])
    assert_close(*((output, th.autograd.grad(output.square().sum(), list(cell.parameters()))) for output in outputs))


def test_every_supported_class_is_compared_above():
    compared = {type(module) for case in ACCEPTED_MODELS for module in make_model(*case).policy.modules()}
    assert compared | {nn.GRUCell, ActorCriticPolicy, MlpExtractor} == set(SUPPORTED_CLASSES)  # see test_ppo_parity


def rectify_mean(model):
    model.actor.mu = nn.Sequential(model.actor.mu, nn.ReLU())


def use_linear_actor(model):
    for actor in (model.actor, model.actor_target):
        actor.mu = nn.Linear(1, 1)
    model.actor.optimizer = Adam(model.actor.parameters())


def insert_batch_renorm(model):
    for critic in (model.critic, model.critic_target):
        critic.qf0[1] = BatchRenorm1d(16)


def freeze_entropy_coefficient(model):
    model.ent_coef_optimizer, model.ent_coef_tensor = None, th.tensor(0.1)


@pytest.mark.parametrize(
    ("cls", "modify"),
    [
        (HCSAC, rectify_mean),
        (HCTD3, use_linear_actor),
        (HCSAC, insert_batch_renorm),
        (HCSAC, freeze_entropy_coefficient),
        (HCTQC, freeze_entropy_coefficient),
    ],
)
def test_supported_classes_in_another_arrangement_match_the_base_class(cls, modify):
    assert_same_as_base_class(cls, modify)


def ignore_arguments(*args):
    return None


def wrap_method(owner, name):
    method = getattr(owner, name)
    return patch.object(owner, name, wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))


def set_option(name, value):
    return lambda model: model.critic.optimizer.param_groups[0].update({name: value})


def set_optimizer(cls):
    return lambda model: setattr(model.critic, "optimizer", cls(model.critic.parameters(), lr=0.1))


class DerivedLinear(nn.Linear):
    pass


class DerivedAdam(Adam):
    pass


#: each modifies an HCSAC; a context manager that it returns is exited after the test
MODIFICATIONS = {
    "forward hook": lambda model: model.critic.qf1[0].register_forward_hook(ignore_arguments),
    "forward pre-hook": lambda model: model.critic_target.register_forward_pre_hook(ignore_arguments),
    "backward hook": lambda model: model.actor.mu.register_full_backward_hook(ignore_arguments),
    "backward pre-hook": lambda model: model.actor.mu.register_full_backward_pre_hook(ignore_arguments),
    "global forward hook": lambda model: module_hooks.register_module_forward_hook(ignore_arguments),
    "global forward pre-hook": lambda model: module_hooks.register_module_forward_pre_hook(ignore_arguments),
    "global backward hook": lambda model: module_hooks.register_module_full_backward_hook(ignore_arguments),
    "global backward pre-hook": lambda model: module_hooks.register_module_full_backward_pre_hook(ignore_arguments),
    "parameter hook": lambda model: model.log_ent_coef.register_hook(ignore_arguments),
    "accumulation hook": lambda model: model.actor.mu.bias.register_post_accumulate_grad_hook(ignore_arguments),
    "step pre-hook": lambda model: model.actor.optimizer.register_step_pre_hook(ignore_arguments),
    "step post-hook": lambda model: model.ent_coef_optimizer.register_step_post_hook(ignore_arguments),
    "global step pre-hook": lambda model: register_optimizer_step_pre_hook(ignore_arguments),
    "global step post-hook": lambda model: register_optimizer_step_post_hook(ignore_arguments),
    "instance forward": lambda model: wrap_method(model.critic, "forward"),
    "instance set_training_mode": lambda model: wrap_method(model.policy, "set_training_mode"),
    "instance zero_grad": lambda model: wrap_method(model.actor.optimizer, "zero_grad"),
    "instance sample": lambda model: wrap_method(model.actor.action_dist, "sample"),
    "class forward": lambda model: wrap_method(nn.ReLU, "forward"),
    "class _predict": lambda model: wrap_method(sac_policies.SACPolicy, "_predict"),
    "class action_log_prob": lambda model: wrap_method(sac_policies.Actor, "action_log_prob"),
    "class log_prob": lambda model: wrap_method(SquashedDiagGaussianDistribution, "log_prob"),
    "class step": lambda model: wrap_method(Adam, "step"),
    "LOG_STD_MIN": lambda model: patch.object(sac_policies, "LOG_STD_MIN", -5),
    "LOG_STD_MAX": lambda model: patch.object(tqc_policies, "LOG_STD_MAX", 0),
    "layer subclass": lambda model: model.critic.qf0.append(DerivedLinear(1, 1)),
    "dropout": lambda model: model.critic.qf0.append(nn.Dropout()),
    "batch renormalization": insert_batch_renorm,
    "spectral_norm": lambda model: nn.utils.spectral_norm(model.actor.mu),
    "parametrization": lambda model: parametrizations.spectral_norm(model.actor.mu),
    "pruning": lambda model: prune.l1_unstructured(model.actor.mu, "weight", 0.5),
    "frozen layer": lambda model: model.actor.mu.requires_grad_(False),
    "compiled alias": lambda model: setattr(model, "critic", th.compile(model.critic, backend="eager")),
    "compiled in place": lambda model: model.actor.compile(backend="eager"),
    "other distribution": lambda model: setattr(model.actor, "action_dist", object()),
    "float64": lambda model: model.critic_target.double(),
    "other device": lambda model: model.critic_target.qf1[-1].to("meta"),
    "autocast": lambda model: th.autocast("cpu"),
    "SGD": set_optimizer(th.optim.SGD),
    "optimizer subclass": set_optimizer(DerivedAdam),
    "second group": lambda model: model.actor.optimizer.add_param_group({"params": nn.Parameter(th.ones(1))}),
    "scheduler": lambda model: th.optim.lr_scheduler.StepLR(model.actor.optimizer, 1),
    "tensor learning rate": set_option("lr", th.tensor(0.1)),
    "weight_decay": set_option("weight_decay", 0.1),
    **{name: set_option(name, True) for name in ("amsgrad", "maximize", "differentiable", "capturable")},
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modification_is_refused(name):
    model = make_model(HCSAC)
    assert is_accelerated(model)
    with ExitStack() as stack:
        # Removing a global backward hook leaves its kind recorded, which would affect later tests.
        stack.enter_context(patch.object(module_hooks, "_global_is_full_backward_hook", None))
        if hasattr(result := MODIFICATIONS[name](model), "__enter__"):
            stack.enter_context(result)
        assert not is_accelerated(model)


def test_removing_a_hook_restores_the_accelerated_path():
    model = make_model(HCSAC)
    model.actor.register_forward_hook(ignore_arguments).remove()
    assert is_accelerated(model)
    assert can_accelerate([deepcopy(model.critic)])


@pytest.mark.parametrize("device", ["cuda", "mps", "meta"])
def test_only_the_cpu_is_accepted(device):
    from torch._subclasses import FakeTensorMode

    make_layer = partial(nn.Linear, 2, 2)
    with FakeTensorMode():
        on_cpu, elsewhere = make_layer(), make_layer()
        elsewhere.weight = nn.Parameter(th.empty(2, 2, device=device), requires_grad=False)
    assert can_accelerate([on_cpu])
    assert not can_accelerate([elsewhere])


WITHOUT_PRIVATE_APIS = """
import sys
from operator import attrgetter

import torch as th
import torch._dynamo  # an optimizer imports it, and it lists torch's private functions

for path in sys.argv[1:]:
    parent, _, name = f"th.{path}".rpartition(".")
    delattr(attrgetter(parent)(sys.modules[__name__]), name)
th.set_num_threads(1)

from sb3_delayed import HCDQN, HCSAC
from sb3_delayed.accelerated import can_accelerate
from tests.envs import make_pendulum, make_small_model

for model in (
    make_small_model(HCSAC, make_pendulum()),
    make_small_model(HCSAC, make_pendulum(), objective="paper", history="gru"),
    make_small_model(HCDQN, "CartPole-v1"),
):
    initial = model.policy.parameters_to_vector()
    model.learn(40).predict(model.observation_space.sample(), deterministic=True)
    print(can_accelerate([model.policy]), (model.policy.parameters_to_vector() != initial).any())
"""


def test_training_without_the_private_apis_takes_the_plain_path():
    paths = [path for path in PRIVATE_APIS if not path.startswith("ops.")]  # a deleted operator is looked up again
    command = [sys.executable, "-c", WITHOUT_PRIVATE_APIS, *paths]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=300)
    assert result.stdout.splitlines() == ["False True"] * 3, result.stderr


def test_private_torch_apis_are_used_only_in_the_accelerated_package():
    attributes = "|".join(name for name in vars(nn.Module()) if name.startswith("_"))
    pattern = re.compile(
        rf"\b(th|torch|nn)(\.\w+)*\._[A-Za-z]|\b(th|torch)\.ops\b|from torch\S* import .*\b_|\.({attributes})\b"
    )
    root = Path(sb3_delayed.__file__).parent
    packages = {
        path.relative_to(root).parts[0] for path in root.rglob("*.py") if pattern.search(path.read_text("utf-8"))
    }
    assert packages == {"accelerated"}
