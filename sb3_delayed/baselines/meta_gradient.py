"""The differentiable path from LIRPG's intrinsic rewards, through one policy update, to the extrinsic objective."""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn


class DiscountedSums:
    """
    Sums of per-step terms, discounted from a step to the end of its episode or rollout: the linear map within GAE.

    Steps are numbered as in SB3's flattened rollout buffer, one environment after another.

    :param dones: the episode-end flags, of shape ``(time, envs)``
    :param decay: the discount per step, γλ
    :param device: the device of the terms
    """

    def __init__(self, dones: np.ndarray, decay: float, device: th.device) -> None:
        ends = dones.T.copy()
        ends[:, -1] = True
        episode_ends = np.flatnonzero(ends)
        self._end_indices = th.as_tensor(np.repeat(episode_ends, np.diff(episode_ends, prepend=-1)), device=device)
        # Weights below 1e-7 are under float32 precision. Dropping them bounds the cost per minibatch.
        horizon = math.log(1e-7) / math.log(max(decay, 1e-7)) if decay < 1 else math.inf
        self._offsets = th.arange(math.ceil(min(horizon, len(dones))), device=device)
        self._weights = decay ** np.arange(len(self._offsets))

    def __call__(self, get_terms: Callable[[th.Tensor], th.Tensor], step_indices: th.Tensor) -> th.Tensor:
        """
        Compute the discounted sum that starts at each of ``step_indices``.

        :param get_terms: maps step indices to their terms; it is called once, with unique indices
        :param step_indices: indices into the flattened rollout buffer
        """
        end_indices = self._end_indices[step_indices, None]
        future_indices = step_indices[:, None] + self._offsets
        in_episode = future_indices <= end_indices
        future_indices = th.minimum(future_indices, end_indices).flatten()
        required_mask = th.zeros_like(self._end_indices).index_fill_(0, future_indices, 1)
        terms = get_terms(required_mask.nonzero()[:, 0])
        values = terms.index_select(0, required_mask.cumsum(0).index_select(0, future_indices) - 1)
        return (values.view_as(in_episode) * in_episode) @ th.as_tensor(
            self._weights, dtype=values.dtype, device=values.device
        )


def compute_clipped_surrogate(log_ratio: th.Tensor, advantages: th.Tensor, clip_range: float) -> th.Tensor:
    """
    Compute PPO's clipped surrogate loss.

    :param log_ratio: the log of the probability ratio between the new and the old policy
    :param advantages: the advantage of each sample
    :param clip_range: PPO's clipping parameter ε
    """
    ratio = log_ratio.exp()
    clipped_ratio = th.where(advantages > 0, ratio.clamp(max=1 + clip_range), ratio.clamp(min=1 - clip_range))
    return -(clipped_ratio * advantages).mean()


def compute_virtual_adam_step(
    loss: th.Tensor, parameters: dict[str, nn.Parameter], optimizer: th.optim.Optimizer, max_grad_norm: float
) -> dict[str, th.Tensor]:
    """
    Compute the parameters after one Adam step on ``loss``, as a differentiable function of the gradient.

    The second moment and the clipping factor are treated as constants. Nothing is modified in place.

    :param loss: the scalar loss
    :param parameters: the parameters by name; those that ``loss`` does not depend on are omitted from the result
    :param optimizer: the Adam optimizer that holds the moments and the learning rate
    :param max_grad_norm: the threshold for gradient norm clipping
    """
    gradients = th.autograd.grad(loss, list(parameters.values()), create_graph=True, allow_unused=True)
    used_parameters = {
        name: value for (name, value), g in zip(parameters.items(), gradients, strict=True) if g is not None
    }
    gradient = th.cat([g.flatten() for g in gradients if g is not None])
    gradient = gradient * (max_grad_norm / (gradient.detach().norm() + 1e-6)).clamp(max=1)

    group = optimizer.param_groups[0]
    beta1, beta2 = group["betas"]
    states = [optimizer.state.get(value, {}) for value in used_parameters.values()]
    if all(states):
        step_count = int(states[0]["step"]) + 1
        first_moment, second_moment = (
            th.cat([state[key].flatten() for state in states]) for key in ("exp_avg", "exp_avg_sq")
        )
    else:
        step_count, first_moment, second_moment = 1, th.zeros_like(gradient), th.zeros_like(gradient)
    first_moment = first_moment.lerp(gradient, 1 - beta1)
    second_moment = second_moment.lerp(gradient.detach().square(), 1 - beta2) / (1 - beta2**step_count)
    flat_update = first_moment * (group["lr"] / (1 - beta1**step_count) / (second_moment.sqrt() + group["eps"]))
    updates = flat_update.split([value.numel() for value in used_parameters.values()])
    return {
        name: value.detach() - update.view_as(value)
        for (name, value), update in zip(used_parameters.items(), updates, strict=True)
    }


class LogProbability(nn.Module):
    """
    Expose a policy's log-probabilities as ``forward``, for ``torch.func.functional_call``.

    :param policy: the policy; its parameters are shared, not copied
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: PyTorchObs, actions: th.Tensor) -> th.Tensor:
        return self.policy.get_distribution(obs).log_prob(actions)
