"""Training on a device other than the CPU: on a fake one everywhere, and on a real accelerator where there is one."""

import io
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3 import SAC
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_delayed import HCDQN, HCPPO, HCSAC, HCTD3, HCTQC, DelayedReward, HCCrossQ
from sb3_delayed.baselines import IRCR, LIRPG, RRD, RUDDER, TrajectorySAC
from tests.envs import SignMatchEnv, get_policy_name, make_pendulum, make_small_model

aten = th.ops.aten
ACCELERATOR = th.accelerator.current_accelerator(check_available=True)
requires_accelerator = pytest.mark.skipif(ACCELERATOR is None, reason="torch finds no accelerator")
#: MPS lacks these, or their backward passes
UNSUPPORTED_OPERATORS = {aten._addmm_activation, aten.segment_reduce}
#: every device accepts an argument on the CPU in these
MIXED_DEVICE_OPERATORS = {aten.copy_, aten.index, aten.index_put, aten.index_put_}


class FakeDeviceMode(TorchDispatchMode):
    """Makes the meta device act as an accelerator without float64. A read from it returns ones."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, th.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            assert name not in UNSUPPORTED_OPERATORS, f"{name} is not on every device"
            assert name in MIXED_DEVICE_OPERATORS or all(tensor.is_meta or tensor.dim() == 0 for tensor in tensors), (
                f"{name} has arguments on two devices"
            )
            if name is aten._local_scalar_dense:
                return th.ones((), dtype=args[0].dtype).item()
            if name is aten.nonzero:
                return args[0].new_empty(args[0].numel(), args[0].dim(), dtype=th.int64)
            if name is aten._to_copy and kwargs.get("device") == th.device("cpu"):
                return th.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = operator(*args, **kwargs)
        assert not (isinstance(result, th.Tensor) and result.is_meta and result.dtype is th.float64), "float64"
        return result


@pytest.fixture(params=["meta", pytest.param(ACCELERATOR, id="accelerator", marks=requires_accelerator)])
def device(request, monkeypatch):
    # As on a real device, to() must keep the parameters that an optimizer holds.
    monkeypatch.setattr(th.__future__, "_swap_module_params_on_conversion", request.param == "meta")
    with FakeDeviceMode() if request.param == "meta" else nullcontext():
        yield th.device(request.param)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x + th.ones(2, 2), "two devices"),
        (lambda x: x.double(), "float64"),
        (lambda x: th._addmm_activation(x, x, x), "not on every device"),
    ],
)
def test_the_fake_device_rejects_what_a_real_one_does(operation, message):
    with FakeDeviceMode(), pytest.raises(AssertionError, match=message):
        operation(th.ones(2, 2, device="meta"))


def make_env(cls, kind="vector"):
    return DelayedReward(SignMatchEnv(kind, horizon=7, discrete=cls is HCDQN), 3)


def train_off_policy(cls, device, kind="vector", **options):
    options |= {"device": device, "batch_size": 8, "learning_starts": 30, "train_freq": 16}
    return make_small_model(cls, make_env(cls, kind), get_policy_name(kind), gradient_steps=2, **options).learn(48)


def assert_trained_on(device, optimizer):
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert {moment.device.type for moment in moments} == {device.type}


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *((cls, {"objective": "paper"}) for cls in (HCSAC, HCTD3, HCTQC, HCCrossQ, HCDQN)),
        (HCDQN, {"objective": "paper", "history": "gru", "overlap": 2, "n_steps": 2}),
        (HCSAC, {}),
        (HCDQN, {"history": "pairwise", "kind": "dict"}),
        (HCDQN, {"history": "gru", "overlap": 2}),
        (HCDQN, {"overlap": 1}),
    ],
)
def test_hc_algorithms(device, cls, options):
    model = train_off_policy(cls, device, detect_prizes=False, **options)
    assert_trained_on(device, model.history_model.optimizer)
    observations = [model.observation_space.sample() for _ in range(4)]
    assert np.isfinite(model.credit(observations, [model.action_space.sample() for _ in range(3)])).all()


@pytest.mark.parametrize("cls", [IRCR, RRD, TrajectorySAC])
def test_off_policy_baselines(device, cls):
    assert_trained_on(device, train_off_policy(cls, device).critic.optimizer)


@pytest.mark.parametrize("cls", [partial(HCPPO, detect_prizes=False), RUDDER, LIRPG])
def test_on_policy_algorithms(device, cls):
    model = cls("MlpPolicy", make_env(cls), n_steps=12, batch_size=12, n_epochs=1, seed=0, device=device).learn(24)
    assert_trained_on(device, model.policy.optimizer)


@requires_accelerator
@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_dense_reward_gives_the_base_algorithms_weights(objective):
    models = [
        make_small_model(cls, make_pendulum(1), device=ACCELERATOR).learn(42)
        for cls in (partial(HCSAC, objective=objective), SAC)
    ]
    assert_close(*(model.policy.state_dict() for model in models), atol=2e-5, rtol=1e-4)


@requires_accelerator
@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_a_saved_model_loads_on_the_cpu(objective):
    model, file = train_off_policy(HCSAC, ACCELERATOR, objective=objective), io.BytesIO()
    model.save(file)
    interval = [[1.0], [-1.0], [1.0]], [[0.5], [0.2]]
    assert_close(HCSAC.load(file, device="cpu").credit(*interval), model.credit(*interval), atol=1e-4, rtol=1e-4)
