"""The operations of updates, on the fused passes of ``sb3_delayed.accelerated``."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.optim import Optimizer

from sb3_delayed import accelerated
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.operations import HUBER_LOSS_WEIGHT, QUANTILE_LOSS_WEIGHT, ActionSamples, Operations


class AcceleratedOperations(Operations):
    """The same results to rounding, for networks and optimizers that ``can_accelerate`` has accepted."""

    def sample_actions(self, actor: Any, *batches: PyTorchObs, critic: Any = None) -> ActionSamples:
        if critic and (forward_pass := accelerated.start_actor_pass(actor, critic, batches)):
            return ActionSamples(*forward_pass.outputs)._replace(forward_pass=forward_pass)
        samples = accelerated.sample_actions(actor, *batches)
        return super().sample_actions(actor, *batches) if samples is None else ActionSamples(*samples)

    def forward_actor(self, actor: Any, obs: PyTorchObs) -> th.Tensor:
        return accelerated.forward_actor(actor, obs)

    def forward_q_network(self, network: Any, obs: PyTorchObs) -> th.Tensor:
        return accelerated.forward_q_network(network, obs)

    def forward_critic(
        self, critic: Any, obs: PyTorchObs, actions: th.Tensor, frozen: bool = False, first_only: bool = False
    ) -> th.Tensor:
        return accelerated.forward_critic(critic, obs, actions, frozen, first_only)

    def _clear_grads(self, optimizers: Sequence[Optimizer]) -> list[th.Tensor]:
        """Remove the gradients of the optimizers' parameters, and return those parameters."""
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
        for parameter in parameters:
            parameter.grad = None
        return parameters

    def backward(self, loss: th.Tensor, optimizers: Sequence[Optimizer]) -> None:
        loss.backward(inputs=self._clear_grads(optimizers))

    def step(self, optimizers: Sequence[Optimizer]) -> None:
        accelerated.step_optimizers(optimizers)

    def sort_rows(self, values: th.Tensor) -> th.Tensor:
        return th.from_numpy(np.sort(values.numpy()))  # NumPy's sort is vectorized

    def clip_gradients(self, network: nn.Module, optimizer: Optimizer, max_norm: float) -> None:
        accelerated.clip_gradients(optimizer, max_norm)

    def _backpropagate_history(self, history: HistoryTerms, values_grad: th.Tensor, weight: float) -> None:
        """Continue from the values' gradient through H. ``weight`` is the regularizer's."""
        if history.set_gradients is not None:
            history.set_gradients(values_grad.sum(1, keepdim=True), weight)
        elif history.regularizer is not None:
            outputs, grads = [history.regularizer], [th.tensor(weight)]
            if history.value is not None:
                outputs, grads = [*outputs, history.value], [*grads, values_grad.sum(1, keepdim=True)]
            th.autograd.backward(outputs, grads, inputs=self._clear_grads(history.optimizers))

    def _fit_fused_critics(
        self, critic: Any, batch: TransitionBatch, loss: accelerated.Loss, history: HistoryTerms, weight: float
    ) -> th.Tensor | None:
        """Take a step of the critics and of H, and return the loss; None if the critics cannot be fused."""
        result = accelerated.backpropagate_values(critic, critic.optimizer, batch.observations, batch.actions, loss)
        if result is None:
            return None
        self._backpropagate_history(history, result[1], weight)
        self.step([critic.optimizer, *history.optimizers])
        return result[0]

    def fit_critics(
        self, critic: Any, batch: TransitionBatch, targets: th.Tensor, weight: float, history: HistoryTerms
    ) -> th.Tensor:
        loss = partial(accelerated.differentiate_squared_error, targets=history.subtract_value(targets), weight=weight)
        result = self._fit_fused_critics(critic, batch, loss, history, weight * len(critic.q_networks))
        return super().fit_critics(critic, batch, targets, weight, history) if result is None else result

    def fit_quantile_critics(
        self, critic: Any, batch: TransitionBatch, targets: th.Tensor, history: HistoryTerms
    ) -> th.Tensor:
        loss = partial(
            accelerated.differentiate_quantile_loss,
            targets=history.subtract_value(targets),
            critic_count=critic.n_critics,
        )
        result = self._fit_fused_critics(critic, batch, loss, history, QUANTILE_LOSS_WEIGHT)
        return super().fit_quantile_critics(critic, batch, targets, history) if result is None else result

    def backpropagate_q_network(
        self, network: Any, optimizer: Optimizer, batch: TransitionBatch, targets: th.Tensor, history: HistoryTerms
    ) -> th.Tensor:
        loss = partial(
            accelerated.differentiate_huber_loss, targets=history.subtract_value(targets), actions=batch.actions
        )
        if (result := accelerated.backpropagate_values(network, optimizer, batch.observations, None, loss)) is None:
            return super().backpropagate_q_network(network, optimizer, batch, targets, history)
        self._backpropagate_history(history, result[1], HUBER_LOSS_WEIGHT)
        return result[0]

    def fit_soft_actor(
        self,
        actor: Any,
        critic: Any,
        batch: TransitionBatch,
        samples: ActionSamples,
        ent_coef: th.Tensor,
        takes_minimum: bool = True,
    ) -> th.Tensor:
        if (forward_pass := samples.forward_pass) is None:
            return super().fit_soft_actor(actor, critic, batch, samples, ent_coef, takes_minimum)
        loss = accelerated.backpropagate_soft_actor(
            actor, forward_pass, critic, batch.observations, ent_coef, takes_minimum
        )
        self.step([actor.optimizer])
        return loss

    def fit_deterministic_actor(self, actor: Any, critic: Any, batch: TransitionBatch) -> th.Tensor:
        if (loss := accelerated.backpropagate_deterministic_actor(actor, critic, batch.observations)) is None:
            return super().fit_deterministic_actor(actor, critic, batch)
        self.step([actor.optimizer])
        return loss

    def fit_entropy_coefficient(
        self, log_ent_coef: th.Tensor, optimizer: Optimizer, log_prob: th.Tensor, target_entropy: float
    ) -> th.Tensor:
        excess = -target_entropy - float(np.add.reduce(log_prob.numpy(), None)) / log_prob.shape[0]
        log_ent_coef.grad = th.from_numpy(np.full(log_ent_coef.shape, excess, np.float32))
        loss = accelerated.wrap_scalar(log_ent_coef.item() * excess)
        self.step([optimizer])
        return loss

    def update_targets(self, pairs: Iterable[tuple[nn.Module, nn.Module]], tau: float) -> None:
        for source, target in pairs:
            accelerated.update_target(source, target, tau)
