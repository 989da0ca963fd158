"""LIRPG (Zheng et al. 2018): PPO on an intrinsic reward, trained so that PPO's updates raise the extrinsic return."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import GymEnv, RolloutBufferSamples
from torch import nn

from sb3_delayed.baselines.learned_reward_ppo import LearnedRewardPPO
from sb3_delayed.baselines.meta_gradient import (
    DiscountedSums,
    LogProbability,
    compute_clipped_surrogate,
    compute_virtual_adam_step,
)
from sb3_delayed.baselines.rollouts import Rollout
from sb3_delayed.signatures import inherit_signature
from sb3_delayed.validation import check_integer, check_non_negative


class _Tanh(nn.Module):
    """Compute tanh through the sigmoid, which is about three times faster on a CPU."""

    def forward(self, x: th.Tensor) -> th.Tensor:
        return 2 * th.sigmoid(2 * x) - 1


class _MetaTargets(NamedTuple):
    """The inputs of the meta-updates, with one row per step in the order of the flattened rollout buffer."""

    states: th.Tensor
    state_actions: th.Tensor
    intrinsic_rewards: th.Tensor  # the values that the rollout buffer's advantages were computed from
    extrinsic_advantages: th.Tensor
    extrinsic_returns: th.Tensor
    discounted_sums: DiscountedSums


class _RolloutBufferView(NamedTuple):
    """The members of a rollout buffer that ``PPO.train`` reads."""

    get: Callable[[int], Iterator[RolloutBufferSamples]]
    values: np.ndarray
    returns: np.ndarray


@inherit_signature
class LIRPG(LearnedRewardPPO):
    """
    PPO with a learned intrinsic reward. Takes every argument of ``PPO``, and these keywords.

    :param policy: ``"MlpPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: the environment, or its id
    :param intrinsic_coef: the weight of the intrinsic reward in the policy's training reward
    :param extrinsic_coef: the weight of the environment's reward in the policy's training reward
    :param reward_learning_rate: the learning rate of the intrinsic reward network
    :param value_learning_rate: the learning rate of the extrinsic value network
    :param reward_net_arch: the hidden layers of each of those two networks
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        intrinsic_coef: float = 1.0,
        extrinsic_coef: float = 0.0,
        reward_learning_rate: float = 1e-4,
        value_learning_rate: float = 1e-4,
        reward_net_arch: tuple[int, ...] | list[int] = (64, 64),
        **kwargs: Any,
    ) -> None:
        self.intrinsic_coef = intrinsic_coef
        self.extrinsic_coef = extrinsic_coef
        self.reward_learning_rate = reward_learning_rate
        self.value_learning_rate = value_learning_rate
        self.reward_net_arch = reward_net_arch
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        for name in ("intrinsic_coef", "extrinsic_coef", "reward_learning_rate", "value_learning_rate"):
            setattr(self, name, check_non_negative(name, getattr(self, name)))
        if self.intrinsic_coef == self.extrinsic_coef == 0:
            raise ValueError("intrinsic_coef and extrinsic_coef are both 0, so the policy has no reward: set one > 0.")
        if not isinstance(self.reward_net_arch, (tuple, list)):
            raise ValueError(f"reward_net_arch must be a list of layer sizes, got {self.reward_net_arch!r}.")
        layers = [check_integer("reward_net_arch: the layer size", size, 1) for size in self.reward_net_arch]
        super()._setup_model()
        if not isinstance(self.policy.optimizer, th.optim.Adam):
            raise ValueError(
                f"optimizer_class={type(self.policy.optimizer).__name__} is not supported: LIRPG differentiates "
                "through a step of Adam. Remove optimizer_class from policy_kwargs."
            )
        n_states, n_actions = spaces.flatdim(self.observation_space), spaces.flatdim(self.action_space)
        self.reward_net = nn.Sequential(*create_mlp(n_states + n_actions, 1, layers, _Tanh, squash_output=True))
        self.extrinsic_value_net = nn.Sequential(*create_mlp(n_states, 1, layers, nn.Tanh))
        networks = [self.reward_net.to(self.device), self.extrinsic_value_net.to(self.device)]
        self.meta_optimizer = th.optim.Adam(
            [{"params": net.parameters()} for net in networks], fused=self.device.type == "cpu"
        )

    @th.no_grad()
    def _compute_learned_rewards(self, rollout: Rollout) -> np.ndarray:
        rollout = rollout.get_last(self.n_steps)
        extrinsic = self._scale_rewards(rollout.rewards)
        states, next_states = self._flatten_rollout(rollout.states), self._flatten_rollout(rollout.next_states)
        state_actions = th.cat([states, self._flatten_rollout(rollout.actions)], dim=1)
        intrinsic = self.reward_net(state_actions)[:, 0]

        values, next_values = self.extrinsic_value_net(states), self.extrinsic_value_net(next_states)
        not_terminated = self._flatten_rollout(~rollout.terminated)
        td_errors = (self._flatten_rollout(extrinsic) + self.gamma * not_terminated * next_values - values)[:, 0]
        discounted_sums = DiscountedSums(rollout.dones, self.gamma * self.gae_lambda, self.device)
        chunks = th.arange(len(states), device=self.device).split(256)
        advantages = th.cat([discounted_sums(td_errors.__getitem__, step_indices) for step_indices in chunks])
        self._meta_targets = _MetaTargets(
            states, state_actions, intrinsic, advantages, advantages + values[:, 0], discounted_sums
        )

        self.logger.record("train/intrinsic_reward_mean", intrinsic.mean().item())
        self.logger.record("train/intrinsic_reward_std", intrinsic.std(correction=0).item())
        return self.intrinsic_coef * intrinsic.view(self.n_envs, -1).T.cpu().numpy() + self.extrinsic_coef * extrinsic

    def train(self) -> None:
        """Run PPO's update, with one update of the intrinsic reward network before each minibatch."""
        # Set here, since load() restores the saved rates after any override.
        learning_rates = self.reward_learning_rate, self.value_learning_rate
        for group, learning_rate in zip(self.meta_optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        buffer = self.rollout_buffer
        next(buffer.get(1))  # flattens the buffer
        minibatches = _RolloutBufferView(partial(self._iterate_minibatches, buffer), buffer.values, buffer.returns)
        self.rollout_buffer = cast(RolloutBuffer, minibatches)
        try:
            super().train()
        finally:
            self.rollout_buffer = buffer

    def _iterate_minibatches(self, buffer: RolloutBuffer, batch_size: int) -> Iterator[RolloutBufferSamples]:
        """Yield the minibatches of one epoch, each after updating the intrinsic reward network on it."""
        actor = LogProbability(self.policy)
        meta_parameters = [*self.reward_net.parameters(), *self.extrinsic_value_net.parameters()]
        for indices in th.as_tensor(np.random.permutation(self.n_steps * self.n_envs)).split(batch_size):
            batch, step_indices = buffer._get_samples(indices.numpy()), indices.to(self.device)
            advantages = self._compute_advantages(batch, step_indices)
            meta_loss = self._compute_meta_loss(
                actor, batch, advantages, self._meta_targets.extrinsic_advantages[step_indices]
            )
            values = self.extrinsic_value_net(self._meta_targets.states[step_indices])[:, 0]
            value_loss = nn.functional.mse_loss(values, self._meta_targets.extrinsic_returns[step_indices])

            self.meta_optimizer.zero_grad()
            (meta_loss + value_loss).backward(inputs=meta_parameters)
            self.meta_optimizer.step()
            self.logger.record_mean("train/meta_loss", meta_loss.item())
            self.logger.record_mean("train/extrinsic_value_loss", value_loss.item())
            yield batch._replace(advantages=advantages.detach(), returns=advantages.detach() + batch.old_values)

    def _compute_advantages(self, batch: RolloutBufferSamples, step_indices: th.Tensor) -> th.Tensor:
        """Compute advantages that are differentiable in the current reward network. GAE is linear in the rewards."""

        def compute_reward_change(indices: th.Tensor) -> th.Tensor:
            current_rewards = self.reward_net(self._meta_targets.state_actions.index_select(0, indices))[:, 0]
            return current_rewards - self._meta_targets.intrinsic_rewards[indices]

        advantage_change = self._meta_targets.discounted_sums(compute_reward_change, step_indices)
        return batch.advantages + self.intrinsic_coef * advantage_change

    def _compute_meta_loss(
        self, actor: LogProbability, batch: RolloutBufferSamples, advantages: th.Tensor, extrinsic: th.Tensor
    ) -> th.Tensor:
        """Compute PPO's loss on the ``extrinsic`` advantages after one virtual policy step on ``advantages``."""
        clip_range = cast(Callable[[float], float], self.clip_range)(self._current_progress_remaining)
        actions = batch.actions.flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions

        def compute_surrogate(log_prob: th.Tensor, weights: th.Tensor) -> th.Tensor:
            if self.normalize_advantage and len(weights) > 1:
                weights = (weights - weights.mean()) / (weights.std() + 1e-8)
            return compute_clipped_surrogate(log_prob - batch.old_log_prob, weights, clip_range)

        distribution = self.policy.get_distribution(batch.observations)
        log_prob = distribution.log_prob(actions)
        loss = compute_surrogate(log_prob, advantages)
        if self.ent_coef:
            entropy = distribution.entropy()
            loss = loss - self.ent_coef * (-log_prob if entropy is None else entropy).mean()
        parameters = {name: value for name, value in actor.named_parameters() if value.requires_grad}
        updated_parameters = compute_virtual_adam_step(loss, parameters, self.policy.optimizer, self.max_grad_norm)
        # tie_weights=True would swap a shared features extractor's weights once per alias and not restore them.
        log_prob = th.func.functional_call(actor, updated_parameters, (batch.observations, actions), tie_weights=False)
        return compute_surrogate(log_prob, extrinsic)

    def _flatten_rollout(self, array: np.ndarray) -> th.Tensor:
        """Reshape ``(time, envs, ...)`` to ``(steps, features)``, in the order of the flattened rollout buffer."""
        return th.as_tensor(RolloutBuffer.swap_and_flatten(array), dtype=th.float32, device=self.device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_meta_targets"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "reward_net", "extrinsic_value_net", "meta_optimizer"], variables
