"""The part of the HC critic that a base algorithm lacks: H, its target network, and their terms in Eq. 8."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.optim import Optimizer

from sb3_delayed.data.batches import Histories, TransitionBatch
from sb3_delayed.hc.regularizer import compute_explained_variance, compute_regularizer
from sb3_delayed.hc.singleton import start_singleton_pass
from sb3_delayed.networks.history_model import HistoryModel

#: about the longest interval that Eq. 8 learns from; the paper itself stops at 60
MAX_RECOMMENDED_LENGTH = 100


class HistoryTerms(NamedTuple):
    """What Eq. 8 adds to one update of a base algorithm. The default instance adds nothing."""

    value: th.Tensor | None = None  # (batch, 1): H(history)
    next_value: th.Tensor | None = None  # (batch, 1): Ĥ(next history), without gradient
    regularizer: th.Tensor | None = None  # λ times Eq. 9
    optimizers: tuple[Optimizer, ...] = ()  # to step with the critic's
    target_pairs: tuple[tuple[nn.Module, nn.Module], ...] = ()  # to update with the critic's target
    #: a faster form of autograd, if there is one: it takes the gradient of ``value``, and the regularizer's weight
    set_gradients: Callable[[th.Tensor, float], None] | None = None

    def add_value(self, values: th.Tensor) -> th.Tensor:
        """Return H(history) + C(s, a), given C(s, a)."""
        return values if self.value is None else values + self.value

    def subtract_value(self, targets: th.Tensor) -> th.Tensor:
        """Return the targets of C(s, a), without gradient, given those of H(history) + C(s, a)."""
        return targets if self.value is None else targets - self.value.detach()

    def compute_targets(self, batch: TransitionBatch, next_values: th.Tensor) -> th.Tensor:
        """Return the TD targets r + γ·(Ĥ(next history) + Ĉ(s', a')), given Ĉ(s', a')."""
        next_values = next_values if self.next_value is None else next_values + self.next_value
        return th.addcmul(batch.rewards, batch.discounts, next_values)

    def add_regularizer(self, loss: th.Tensor, weight: float) -> th.Tensor:
        """
        Return the critic's loss plus the regularizer.

        :param weight: the ratio of ``loss`` to the mean squared TD error where that is small, so that λ has the
            meaning of Eq. 8 under every base algorithm
        """
        return loss if self.regularizer is None else loss.add(self.regularizer, alpha=weight)


class HistoryCritic(nn.Module):
    """
    H and its target network. All the base algorithm's critics share them.

    :param model: H, with its optimizer
    """

    def __init__(self, model: HistoryModel) -> None:
        super().__init__()
        self.model, self.target = model, deepcopy(model).eval()

    def forward(
        self, histories: Histories, reg_coef: float, with_diagnostics: bool
    ) -> tuple[HistoryTerms, dict[str, th.Tensor]]:
        """
        Return the terms of Eq. 8 for a batch, and metrics by name.

        :param reg_coef: λ
        :param with_diagnostics: whether the metrics include the explained variance
        """
        fused = start_singleton_pass(self.model, self.target, histories)
        values, loss, predictions, next_values = fused.attach_to_graph() if fused else self._compute_terms(histories)
        metrics = {"history_loss": loss}
        if with_diagnostics:
            regression = predictions, histories.interval_rewards, histories.has_reward
            metrics["history_explained_variance"] = compute_explained_variance(*regression)
        optimizers, pairs = (self.model.optimizer,), ((self.model, self.target),)
        set_gradients = partial(fused.set_gradients, reg_coef) if fused else None
        return HistoryTerms(values, next_values, reg_coef * loss, optimizers, pairs, set_gradients), metrics

    def _compute_terms(self, histories: Histories) -> tuple[th.Tensor, ...]:
        """Return H(history), the regularizer, H(interval) and Ĥ(next history)."""
        indices = th.cat([histories.prefix_index, histories.interval_index])
        values, predictions = self.model(histories).index_select(0, indices).chunk(2)
        with th.no_grad():
            next_values = self.target(histories).index_select(0, histories.next_prefix_index)
        loss = compute_regularizer(predictions, histories.interval_rewards, histories.has_reward)
        return values, loss, predictions, next_values

    @th.no_grad()
    def compute_increments(self, observations: PyTorchObs, actions: th.Tensor, overlap: int) -> th.Tensor:
        """Return what each step of an interval adds to H, where the interval starts its episode."""
        try:
            steps = self.model.eval().encoder(observations, actions)
            values = self.model.evaluate_prefixes(nn.functional.pad(steps, (0, 0, overlap, 0))[None])[0]
        finally:
            self.model.train()
        return values.diff(prepend=values.new_zeros(1))[overlap:]
