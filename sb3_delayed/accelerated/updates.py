"""The gradients of the critics' and the actors' losses without autograd, whose engine takes a tenth of an update."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.optim import Optimizer

from sb3_delayed.accelerated.gaussian import GaussianPass
from sb3_delayed.accelerated.kernels import skip_autograd, wrap_scalar
from sb3_delayed.accelerated.layers import Layer, extract_layers
from sb3_delayed.accelerated.networks import extract_features, extract_gaussian_layers
from sb3_delayed.accelerated.passes import ParallelPass, list_parameters

#: maps a network's values to a loss, and to its gradient with respect to them
type Loss = Callable[[th.Tensor], tuple[th.Tensor, th.Tensor]]


def _has_flat_input(network: Any) -> bool:
    return type(network._modules["features_extractor"]) is FlattenExtractor


def extract_stacks(network: Any, heads: Sequence[Any]) -> list[list[Layer]] | None:
    """Return the layers of each of ``heads``, if all can be fused and the features extractor has no parameters."""
    stacks: list[Any] = list(map(extract_layers, heads))
    return stacks if _has_flat_input(network) and all(stacks) else None


def assign_grads(optimizer: Optimizer, parameters: Iterable[th.Tensor], grads: Iterable[th.Tensor]) -> None:
    """Set the gradients of ``parameters``, and remove those of ``optimizer``'s others."""
    totals: dict[int, th.Tensor] = {}
    for parameter, grad in zip(parameters, grads, strict=True):
        key = id(parameter)
        parameter.grad = totals[key] = totals[key] + grad if key in totals else grad  # a layer may be used twice
    for parameter in optimizer.param_groups[0]["params"]:
        if id(parameter) not in totals:
            parameter.grad = None


def backpropagate_values(
    network: Any, optimizer: Optimizer, obs: Any, actions: th.Tensor | None, differentiate_loss: Loss
) -> tuple[th.Tensor, th.Tensor] | None:
    """
    Set the gradients of ``optimizer``'s parameters to those of a loss on a network's values.

    :param network: a critic, or a DQN network if ``actions`` is None
    :return: the result of ``differentiate_loss``; None if the network cannot be fused
    """
    stacks = extract_stacks(network, [network._modules["q_net"]] if actions is None else network.q_networks)
    if stacks is None:
        return None
    features = extract_features(network, obs)
    with skip_autograd():
        forward_pass = ParallelPass(stacks, features if actions is None else th.cat([features, actions], dim=1))
        loss, values_grad = differentiate_loss(forward_pass.output)
    parameters = [parameter for layers in stacks for parameter in list_parameters(layers)]
    assign_grads(optimizer, parameters, forward_pass.backward(values_grad, to_input=False, to_parameters=True)[1])
    return loss, values_grad


def start_actor_pass(actor: Any, critic: Any, batches: Sequence[Any]) -> GaussianPass | None:
    """Return the actor's pass for ``backpropagate_soft_actor``; None if the actor or the critic cannot be fused."""
    layers = extract_gaussian_layers(actor)
    if layers is None or not _has_flat_input(actor) or extract_stacks(critic, critic.q_networks) is None:
        return None
    return GaussianPass([extract_features(actor, obs) for obs in batches], *layers, actor.action_dist.epsilon)


def _compute_actions_grad(critic_pass: ParallelPass, values_grad: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Return the gradient of ``actions``, the last columns of a critic's input."""
    columns = slice(-actions.shape[1], None)
    first_layers = [layers[0] for layers in critic_pass.stacks]
    if not all(type(layer) is Layer for layer in first_layers):
        return critic_pass.backward(values_grad, to_input=True, to_parameters=False)[0][:, columns]
    for layer in first_layers:  # the observations need no gradient
        layer.weight = layer.weight[:, columns]
    return critic_pass.backward(values_grad, to_input=True, to_parameters=False)[0]


def backpropagate_soft_actor(
    actor: Any, actor_pass: GaussianPass, critic: Any, obs: Any, ent_coef: th.Tensor, takes_minimum: bool
) -> th.Tensor:
    """Set the actor's gradients to those of ``Operations.fit_soft_actor``'s loss, and return that loss."""
    actions, log_prob, *_ = actor_pass.outputs
    stacks: Any = extract_stacks(critic, critic.q_networks)
    with skip_autograd():
        critic_pass = ParallelPass(stacks, th.cat([extract_features(critic, obs), actions], dim=1))
        values, alpha = critic_pass.output.numpy(), ent_coef.item()
        if takes_minimum:
            weights = np.arange(values.shape[1]) == values.argmin(1, keepdims=True)
        else:
            weights = np.full(values.shape, 1 / values.shape[1])
        values_grad = np.multiply(weights, -1 / len(values), dtype=np.float32)
        actions_grad = _compute_actions_grad(critic_pass, th.from_numpy(values_grad), actions)
        grads = actor_pass.backward(actions_grad.numpy(), alpha / len(values), to_input=False)[1]
    loss = wrap_scalar(alpha / len(values) * np.add.reduce(log_prob.numpy(), None) + np.vdot(values_grad, values))
    assign_grads(actor.optimizer, actor_pass.parameters, grads)
    return loss


def backpropagate_deterministic_actor(actor: Any, critic: Any, obs: Any) -> th.Tensor | None:
    """Set a TD3 actor's gradients to those of minus the first critic's mean, and return that; None unless fused."""
    actor_stacks = extract_stacks(actor, [actor._modules["mu"]])
    critic_stacks = extract_stacks(critic, critic.q_networks[:1])
    if actor_stacks is None or critic_stacks is None:
        return None
    with skip_autograd():
        actor_pass = ParallelPass(actor_stacks, extract_features(actor, obs))
        actions = actor_pass.output
        critic_pass = ParallelPass(critic_stacks, th.cat([extract_features(critic, obs), actions], dim=1))
        values_grad = th.full_like(critic_pass.output, -1 / critic_pass.output.numel())
        actions_grad = _compute_actions_grad(critic_pass, values_grad, actions)
        grads = actor_pass.backward(actions_grad, to_input=False, to_parameters=True)[1]
        loss = critic_pass.output.mean().neg_()
    assign_grads(actor.optimizer, list_parameters(actor_stacks[0]), grads)
    return loss
