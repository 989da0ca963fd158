"""Optimizer steps and target updates that process all of a network's tensors in one call."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn
from torch.optim import Optimizer

from sb3_delayed.accelerated.kernels import skip_autograd, wrap_scalar

FLUSH_PERIOD = 64  # steps; too few for a moment that is kept to decay into the subnormal range


def step_optimizers(optimizers: Sequence[Optimizer]) -> None:
    """Take a step of each Adam optimizer with torch's fused kernel. ``Adam.step`` adds as much time again."""
    for optimizer in optimizers:
        group = optimizer.param_groups[0]
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [optimizer.state[parameter] for parameter in parameters]
        if not (states and all(states)):  # step() creates the moments
            optimizer.step()
            continue
        means, squares, counts = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        (beta1, beta2), grads = group["betas"], [parameter.grad for parameter in parameters]
        with skip_autograd():
            for count in map(th.Tensor.numpy, counts):  # NumPy is faster on scalars
                count += 1
            th._fused_adam_(
                parameters, grads, means, squares, [], counts,
                lr=group["lr"], beta1=beta1, beta2=beta2, eps=group["eps"],
                weight_decay=0.0, amsgrad=False, maximize=False,
            )  # fmt: skip
            if counts[0].item() % FLUSH_PERIOD == 0:
                # The moments of a dead ReLU decay into subnormal numbers, on which Intel processors are slow. Zero
                # those whose square root is lost in rounding beside epsilon.
                for moment in means + squares:
                    th.hardshrink(moment, (1e-7 * group["eps"]) ** 2, out=moment)


def clip_gradients(optimizer: Optimizer, max_norm: float) -> None:
    """Scale the gradients of ``optimizer``'s parameters as ``clip_grad_norm_`` does."""
    grads = [parameter.grad for parameter in optimizer.param_groups[0]["params"] if parameter.grad is not None]
    with skip_autograd():
        values = th.cat([grad.ravel() for grad in grads])
        norm = math.sqrt(values.dot(values).item())  # torch's norms are slower
        if (factor := max_norm / (norm + 1e-6)) < 1:
            scale = wrap_scalar(factor)
            for grad in grads:
                grad.mul_(scale)


def _list_tensors(module: nn.Module) -> tuple[list[th.Tensor], list[Any]]:
    """Return a module's distinct parameters and its batch statistics, in a fifth of the time of ``parameters()``."""
    modules: list[Any] = [module]
    parameters, statistics = {}, []
    for each in modules:
        modules += each._modules.values()
        for parameter in each._parameters.values():
            if parameter is not None:
                parameters[id(parameter)] = parameter
        if each._buffers:
            statistics += [
                buffer for name, buffer in each._buffers.items() if "running_" in name and buffer is not None
            ]
    return list(parameters.values()), statistics


def update_target(source: nn.Module, target: nn.Module, tau: float) -> None:
    """Move ``target`` toward ``source``: parameters by Polyak averaging, batch statistics by copying."""
    (parameters, statistics), (target_parameters, target_statistics) = _list_tensors(source), _list_tensors(target)
    with th.no_grad():
        th._foreach_lerp_(target_parameters, parameters, tau)
        for statistic, target_statistic in zip(statistics, target_statistics, strict=True):
            target_statistic.copy_(statistic)
