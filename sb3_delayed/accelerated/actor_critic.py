"""The actor and the value network of an on-policy algorithm, as one fused pass."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_delayed.accelerated.gaussian import LOG_SQRT_2PI
from sb3_delayed.accelerated.layers import Layer, extract_layers
from sb3_delayed.accelerated.networks import extract_features
from sb3_delayed.accelerated.passes import ParallelPass, list_parameters
from sb3_delayed.accelerated.updates import assign_grads


def extract_actor_critic_layers(policy: Any) -> list[list[Layer]] | None:
    """Return the layers of an ``ActorCriticPolicy``'s actor and value network; None if they cannot be fused."""
    extractor = policy.mlp_extractor
    features_extractors = policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor
    if (
        type(policy.action_dist) not in (DiagGaussianDistribution, CategoricalDistribution)
        or set(map(type, features_extractors)) != {FlattenExtractor}
        or {type(extractor.policy_net), type(extractor.value_net)} != {th.nn.Sequential}
    ):
        return None
    stacks: list[Any] = [
        extract_layers([*extractor.policy_net, policy.action_net]),
        extract_layers([*extractor.value_net, policy.value_net]),
    ]
    return stacks if all(stacks) else None


class ActorCriticPass:
    """
    The results of ``policy.evaluate_actions`` as arrays: ``values`` and ``log_prob`` of each row, and mean ``entropy``.

    :param stacks: the result of ``extract_actor_critic_layers``
    :param actions: (batch, action_dim), as the rollout buffer holds them
    """

    def __init__(self, policy: Any, stacks: list[list[Layer]], obs: Any, actions: np.ndarray) -> None:
        self.policy, self.forward_pass = policy, ParallelPass(stacks, extract_features(policy, obs))
        output = self.forward_pass.output.numpy()
        head, self.values = output[:, :-1], output[:, -1]
        self.is_gaussian = type(policy.action_dist) is DiagGaussianDistribution
        # Each slope is with respect to the head: the mean, or the logits.
        if self.is_gaussian:
            log_std = policy.log_std.detach().numpy()
            inverse_std, log_scale = np.exp(-log_std), float(log_std.sum()) + LOG_SQRT_2PI * len(log_std)
            noise = (actions - head) * inverse_std
            self.squared_noise, self.log_prob_slope = noise * noise, noise * inverse_std
            self.log_prob, self.entropy = -0.5 * self.squared_noise.sum(1) - log_scale, len(log_std) / 2 + log_scale
        else:
            log_probs = head - np.logaddexp.reduce(head, 1, keepdims=True)
            probs, is_taken = np.exp(log_probs), actions == np.arange(head.shape[1])
            entropies = -(probs * log_probs).sum(1, keepdims=True)
            self.log_prob, self.entropy = log_probs[is_taken], float(entropies.mean())
            self.log_prob_slope, self.entropy_slope = is_taken - probs, -probs * (log_probs + entropies) / len(head)

    def backward(self, values_grad: np.ndarray, log_prob_grad: np.ndarray, entropy_grad: float) -> None:
        """Set the policy's gradients, given those of the three results."""
        head_grad = log_prob_grad[:, None] * self.log_prob_slope
        if not self.is_gaussian:
            head_grad += entropy_grad * self.entropy_slope
        grad = th.from_numpy(np.concatenate([head_grad, values_grad[:, None]], 1, dtype=np.float32))
        grads = self.forward_pass.backward(grad, to_input=False, to_parameters=True)[1]
        parameters = [parameter for layers in self.forward_pass.stacks for parameter in list_parameters(layers)]
        if self.is_gaussian:
            parameters.append(self.policy.log_std)
            grads.append(th.from_numpy(np.float32(log_prob_grad @ (self.squared_noise - 1) + entropy_grad)))
        assign_grads(self.policy.optimizer, parameters, grads)
