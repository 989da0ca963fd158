"""The calls of networks and optimizers that updates consist of: as SB3 makes them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch as th
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from torch import nn
from torch.optim import Optimizer

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms

#: the ratio of each loss to the mean squared TD error, where that is small
HUBER_LOSS_WEIGHT, QUANTILE_LOSS_WEIGHT = 1 / 2, 1 / 4


def compute_squared_error(values: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Return the mean squared TD error, averaged over the critics; ``values`` is (batch, critics)."""
    return th.nn.functional.mse_loss(values, targets.expand_as(values))


class ActionSamples(NamedTuple):
    """A stochastic actor's actions, each with a column of log-probabilities. The next ones have no gradients."""

    actions: th.Tensor
    log_prob: th.Tensor
    next_actions: Any = None
    next_log_prob: Any = None
    forward_pass: Any = None  # if it is set, it takes the place of autograd's graph


class Operations:
    """Calls every module and optimizer through its public methods, as SB3 does, on any device."""

    def sample_actions(self, actor: Any, *batches: PyTorchObs, critic: Any = None) -> ActionSamples:
        """
        Sample an action for each observation.

        :param batches: the observations, and optionally the next observations
        :param critic: if it is given, the samples' gradients are needed only by ``fit_soft_actor`` on this critic
        """
        outputs: list[th.Tensor] = []
        for obs in batches:
            with th.set_grad_enabled(th.is_grad_enabled() and not outputs):
                actions, log_prob = actor.action_log_prob(obs)
            outputs += actions, log_prob.reshape(-1, 1)
        return ActionSamples(*outputs)

    def forward_actor(self, actor: Any, obs: PyTorchObs) -> th.Tensor:
        """Return a deterministic actor's actions."""
        return actor(obs)

    def forward_q_network(self, network: Any, obs: PyTorchObs) -> th.Tensor:
        """Return a DQN network's value of each action, (batch, actions)."""
        return network(obs)

    def forward_critic(
        self, critic: Any, obs: PyTorchObs, actions: th.Tensor, frozen: bool = False, first_only: bool = False
    ) -> th.Tensor:
        """
        Return the critics' outputs side by side, (batch, critics) or (batch, critics × quantiles).

        :param frozen: whether only the gradient of ``actions`` is needed
        :param first_only: whether to evaluate only the first critic
        """
        values = critic.q1_forward(obs, actions) if first_only else critic(obs, actions)
        return values.flatten(1) if isinstance(values, th.Tensor) else th.cat(values, dim=1)

    def compute_values(self, critic: Any, batch: TransitionBatch, actions: th.Tensor, **options: bool) -> th.Tensor:
        """Return ``forward_critic`` at each transition's start."""
        return self.forward_critic(critic, batch.observations, actions, **options)

    def compute_next_values(self, critic: Any, batch: TransitionBatch, actions: th.Tensor) -> th.Tensor:
        """Return ``forward_critic`` at each transition's end."""
        return self.forward_critic(critic, batch.next_observations, actions)

    def sort_rows(self, values: th.Tensor) -> th.Tensor:
        """Return each row of ``values``, which has no gradient, in ascending order."""
        return values.sort().values

    def backward(self, loss: th.Tensor, optimizers: Sequence[Optimizer]) -> None:
        """Replace the gradients of the optimizers' parameters with those of ``loss``."""
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()

    def clip_gradients(self, network: nn.Module, optimizer: Optimizer, max_norm: float) -> None:
        """Limit the joint norm of the gradients of ``network``, which ``optimizer`` trains, to ``max_norm``."""
        nn.utils.clip_grad_norm_(network.parameters(), max_norm)

    def step(self, optimizers: Sequence[Optimizer]) -> None:
        """Take a step of each optimizer."""
        for optimizer in optimizers:
            optimizer.step()

    def minimize(self, loss: th.Tensor, optimizers: Sequence[Optimizer]) -> None:
        """Take one gradient step on ``loss``."""
        self.backward(loss, optimizers)
        self.step(optimizers)

    def fit_critics(
        self, critic: Any, batch: TransitionBatch, targets: th.Tensor, weight: float, history: HistoryTerms
    ) -> th.Tensor:
        """Take a step on ``weight`` times the sum of the critics' mean squared TD errors, and return that loss."""
        values = history.add_value(self.compute_values(critic, batch, batch.actions))
        weight *= values.shape[1]
        loss = weight * compute_squared_error(values, targets)
        self.minimize(history.add_regularizer(loss, weight), [critic.optimizer, *history.optimizers])
        return loss

    def fit_quantile_critics(
        self, critic: Any, batch: TransitionBatch, targets: th.Tensor, history: HistoryTerms
    ) -> th.Tensor:
        """Take a step on the mean quantile Huber loss against ``targets``, (batch, targets), and return that loss."""
        quantiles = history.add_value(self.compute_values(critic, batch, batch.actions))
        loss = quantile_huber_loss(quantiles.unflatten(1, (critic.n_critics, -1)), targets[:, None], None, False)
        self.minimize(history.add_regularizer(loss, QUANTILE_LOSS_WEIGHT), [critic.optimizer, *history.optimizers])
        return loss

    def backpropagate_q_network(
        self, network: Any, optimizer: Optimizer, batch: TransitionBatch, targets: th.Tensor, history: HistoryTerms
    ) -> th.Tensor:
        """Set the gradients to those of the mean Huber loss of the actions taken, and return that loss."""
        values = self.forward_q_network(network, batch.observations).gather(1, batch.actions.long())
        loss = th.nn.functional.smooth_l1_loss(history.add_value(values), targets)
        self.backward(history.add_regularizer(loss, HUBER_LOSS_WEIGHT), [optimizer, *history.optimizers])
        return loss

    def fit_soft_actor(
        self,
        actor: Any,
        critic: Any,
        batch: TransitionBatch,
        samples: ActionSamples,
        ent_coef: th.Tensor,
        takes_minimum: bool = True,
    ) -> th.Tensor:
        """
        Take a step on the mean of α·log π(a | s) less the critics' value, and return that loss.

        :param takes_minimum: whether that value is the least of the critics' outputs; otherwise it is their mean
        """
        values = self.compute_values(critic, batch, samples.actions, frozen=True)
        values = values.min(1, keepdim=True).values if takes_minimum else values.mean(1, keepdim=True)
        loss = (ent_coef * samples.log_prob - values).mean()
        self.minimize(loss, [actor.optimizer])
        return loss

    def fit_deterministic_actor(self, actor: Any, critic: Any, batch: TransitionBatch) -> th.Tensor:
        """Take a step on minus the first critic's mean value of the actor's actions, and return that loss."""
        actions = self.forward_actor(actor, batch.observations)
        loss = -self.compute_values(critic, batch, actions, frozen=True, first_only=True).mean()
        self.minimize(loss, [actor.optimizer])
        return loss

    def fit_entropy_coefficient(
        self, log_ent_coef: th.Tensor, optimizer: Optimizer, log_prob: th.Tensor, target_entropy: float
    ) -> th.Tensor:
        """Take a step on log α times the entropy above its target, and return that loss."""
        loss = -(log_ent_coef * (log_prob + target_entropy)).mean()
        self.minimize(loss, [optimizer])
        return loss

    def update_targets(self, pairs: Iterable[tuple[nn.Module, nn.Module]], tau: float) -> None:
        """Move each target network toward its source: parameters by Polyak averaging, batch statistics by copying."""
        for source, target in pairs:
            polyak_update(source.parameters(), target.parameters(), tau)
            names = [name for name, _ in source.named_buffers() if "running_" in name]
            polyak_update(map(source.get_buffer, names), map(target.get_buffer, names), 1.0)
