"""The one predicate that decides whether the accelerated path may stand in for calls of modules and optimizers."""

import importlib
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any

import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.crossq import policies as crossq
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel, ContinuousCritic
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn
from torch.optim import Adam, Optimizer

from sb3_delayed.accelerated.gaussian import LOG_STD_MAX, LOG_STD_MIN
from sb3_delayed.accelerated.kernels import PREFER_ONEDNN

#: The classes that the accelerated path is tested with. None depends on ``training``, except BatchRenorm1d, which is
#: accepted only in CrossQ's networks: their update sets its mode before each use.
SUPPORTED_CLASSES: list[Any] = [
    *(nn.Sequential, nn.ModuleDict, nn.Identity, nn.Flatten, nn.Linear, nn.Conv2d, nn.GRUCell, nn.LayerNorm),
    *(nn.ReLU, nn.Tanh, nn.GELU, nn.ELU, nn.Hardtanh, BatchRenorm1d),
    *(FlattenExtractor, NatureCNN, CombinedExtractor),
    *(sac.Actor, td3.Actor, tqc.Actor, crossq.Actor, ContinuousCritic, tqc.Critic, crossq.CrossQCritic, dqn.QNetwork),
    *(
        getattr(module, name)
        for module in (sac, td3, tqc, dqn)
        for name in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
    ),
    *(crossq.MlpPolicy, ActorCriticPolicy, MlpExtractor),
]
SUPPORTED_DISTRIBUTIONS = (
    *(SquashedDiagGaussianDistribution, StateDependentNoiseDistribution),
    *(DiagGaussianDistribution, CategoricalDistribution),
)
BYPASSED_METHODS = {
    *("forward", "extract_features", "action_log_prob", "get_action_dist_params", "q1_forward"),
    *("predict", "_predict", "obs_to_tensor", "set_training_mode", "train", "step", "zero_grad"),
    *("evaluate_actions", "_get_action_dist_from_latent", "forward_actor", "forward_critic"),
}
DISTRIBUTION_METHODS = {
    *("proba_distribution", "sample", "mode", "log_prob", "entropy"),
    *("get_actions", "actions_from_params", "log_prob_from_params"),
}
PRIVATE_APIS = (
    *("_addmm_activation", "_fused_adam_", "_foreach_lerp_", "_C._AutoDispatchBelowADInplaceOrView"),
    *("ops.aten.threshold_backward.grad_input", "ops.aten.tanh_backward.grad_input", "ops.aten.sigmoid_backward"),
    *(["ops.mkldnn._linear_pointwise.default"] if PREFER_ONEDNN else []),
)


def _record_methods(cls: type, names: set[str]) -> tuple[Callable[[type], Any], Any]:
    get_methods = attrgetter(*(name for name in names if hasattr(cls, name)))
    return get_methods, get_methods(cls)


# Each class's methods at import, by which a later patch of the class is recognized.
_CROSSQ_FORWARDS = {cls: cls.forward for cls in SUPPORTED_CLASSES}
_FORWARDS = {cls: forward for cls, forward in _CROSSQ_FORWARDS.items() if cls is not BatchRenorm1d}
_CROSSQ_CLASSES = {crossq.MlpPolicy, crossq.Actor, crossq.CrossQCritic}
_NETWORK_METHODS = {
    cls: _record_methods(cls, BYPASSED_METHODS)
    for cls in SUPPORTED_CLASSES
    if issubclass(cls, (BaseModel, MlpExtractor))
}
_DISTRIBUTION_METHODS = {cls: _record_methods(cls, DISTRIBUTION_METHODS) for cls in SUPPORTED_DISTRIBUTIONS}
_module_globals = vars(nn.modules.module)
_optimizer_globals = vars(importlib.import_module("torch.optim.optimizer"))


def accept_as_parent(cls: type[nn.Module]) -> None:
    """Let ``can_accelerate`` accept a class that is defined above this package, with its present ``forward``."""
    _FORWARDS[cls] = cls.forward


@cache
def _has_private_apis() -> bool:
    return bool(attrgetter(*PRIVATE_APIS)(th))


def _has_global_hooks() -> bool:
    return bool(
        _module_globals["_global_forward_hooks"]
        or _module_globals["_global_forward_pre_hooks"]
        or _module_globals["_global_backward_hooks"]
        or _module_globals["_global_backward_pre_hooks"]
        or _optimizer_globals["_global_optimizer_pre_hooks"]
        or _optimizer_globals["_global_optimizer_post_hooks"]
    )


def _is_unmodified_network(network: Any) -> bool:
    """Check what only SB3's policies and networks have: methods besides ``forward``, and a distribution."""
    get_methods, methods = _NETWORK_METHODS[type(network)]
    if get_methods(type(network)) != methods:
        return False
    if (distribution := network.__dict__.get("action_dist")) is None:
        return True
    get_methods, methods = _DISTRIBUTION_METHODS[type(distribution)]
    return (
        get_methods(type(distribution)) == methods
        and DISTRIBUTION_METHODS.isdisjoint(distribution.__dict__)
        and LOG_STD_MIN == sac.LOG_STD_MIN == tqc.LOG_STD_MIN == crossq.LOG_STD_MIN
        and LOG_STD_MAX == sac.LOG_STD_MAX == tqc.LOG_STD_MAX == crossq.LOG_STD_MAX
    )


def _are_unmodified_modules(modules: Iterable[Any], recurse: bool) -> bool:
    pending = list(modules)
    forwards = _CROSSQ_FORWARDS if pending and type(pending[0]) in _CROSSQ_CLASSES else _FORWARDS
    for module in pending:  # it runs over dozens of modules at each step, so it reads their dicts directly
        state, cls = module.__dict__, type(module)
        if (
            forwards.get(cls) is not cls.forward
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or not state.keys().isdisjoint(BYPASSED_METHODS)
            or (cls in _NETWORK_METHODS and not _is_unmodified_network(module))
            or "_compiled_call_impl" in state
        ):
            return False
        if parameters := state["_parameters"]:
            for parameter in parameters.values():
                if parameter is not None and not (parameter.is_cpu and parameter.dtype is th.float32):
                    return False
        if recurse and (children := state["_modules"]):
            pending += children.values()
    return True


def _is_unmodified_optimizer(optimizer: Any) -> bool:
    if type(optimizer) is not Adam or len(optimizer.param_groups) > 1:
        return False
    group = optimizer.param_groups[0]
    return not (
        any(group[option] for option in ("amsgrad", "weight_decay", "maximize", "differentiable", "capturable"))
        or isinstance(group["lr"], th.Tensor)
        or not vars(optimizer).keys().isdisjoint(BYPASSED_METHODS)  # a scheduler wraps step()
        or Adam.step.__globals__ is not _optimizer_globals  # torch's own wrapper of step() is defined there
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or any(p._backward_hooks or p._post_accumulate_grad_hooks or not p.requires_grad for p in group["params"])
    )


def can_accelerate(
    modules: Iterable[Any], optimizers: Iterable[Optimizer] = (), parents: Iterable[nn.Module] = ()
) -> bool:
    """
    Return whether skipping the methods of ``modules`` and ``optimizers`` would change nothing but the rounding.

    That holds for float32 modules on a CPU, of the supported classes, with no hook or replaced method, and for
    default Adam. It does not hold if torch lacks a private API that this package reads.

    :param parents: modules whose own methods are skipped, and whose other children are not used
    """
    try:
        return (
            _has_private_apis()
            and not (_has_global_hooks() or th.is_autocast_enabled("cpu") or th.compiler.is_compiling())
            and _are_unmodified_modules(modules, recurse=True)
            and _are_unmodified_modules(parents, recurse=False)
            and all(map(_is_unmodified_optimizer, optimizers))
        )
    except AttributeError, KeyError:
        return False
