"""The terms of Eq. 8 for a Singleton H on the accelerated path, with explicit gradients."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.optim import Optimizer

from sb3_delayed.accelerated.gate import accept_as_parent, can_accelerate
from sb3_delayed.accelerated.layers import Layer, extract_layers
from sb3_delayed.accelerated.passes import ParallelPass, list_parameters
from sb3_delayed.accelerated.updates import assign_grads
from sb3_delayed.data.batches import Histories
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.networks.history import SingletonHistory
from sb3_delayed.networks.history_model import HistoryModel

for _cls in (HistoryModel, StepEncoder, SingletonHistory):
    accept_as_parent(_cls)


def _extract_term(model: HistoryModel, *optimizers: Optimizer) -> list[Layer] | None:
    """Return the layers of a Singleton's term b(s, a), if they can stand in for ``model``."""
    encoder, network = model.encoder, model.network
    if type(network) is not SingletonHistory or type(encoder.features_extractor) is not FlattenExtractor:
        return None
    (term,) = network.terms
    return extract_layers(term) if can_accelerate([term], optimizers, parents=[model, encoder, network]) else None


def _accumulate_sequences(values: np.ndarray, shapes: list[tuple[int, int]], direction: int) -> np.ndarray:
    """Replace each row's value with the sum up to it in its sequence, or from it on if ``direction`` is −1."""
    start = 0
    for count, time in shapes:
        block = values[start : start + count * time].reshape(count, time)[:, ::direction]
        np.add.accumulate(block, 1, out=block)
        start += count * time
    return values


def _compute_prefix_values(forward_pass: ParallelPass, shapes: list[tuple[int, int]]) -> np.ndarray:
    """Return the column of values that the ``*_index`` fields of ``Histories`` index."""
    values = np.zeros(1 + forward_pass.output.shape[0], np.float32)
    values[1:] = forward_pass.output.numpy()[:, 0]
    _accumulate_sequences(values[1:], shapes, 1)
    return values[:, None]


class SingletonPass:
    """A pass of H and its target over a batch. ``outputs`` is H(history), Eq. 9, H(interval) and Ĥ(next history)."""

    def __init__(
        self, model: HistoryModel, layers: list[Layer], target_layers: list[Layer], histories: Histories
    ) -> None:
        steps = model.encoder(histories.observations, histories.actions)  # it has no parameters
        steps = steps if histories.mask is None else steps * histories.mask
        self.optimizer, self.parameters, self.shapes = model.optimizer, list_parameters(layers), histories.shapes
        self.forward_pass = ParallelPass([layers], steps)
        values = _compute_prefix_values(self.forward_pass, self.shapes)
        target_values = _compute_prefix_values(ParallelPass([target_layers], steps), self.shapes)

        self.indices = np.array([histories.prefix_index.numpy(), histories.interval_index.numpy()])
        prefix_values, predictions = values[self.indices]
        errors = predictions - histories.interval_rewards.numpy()
        self.slopes = errors * (2 / max(float(histories.has_reward.numpy().sum()), 1))
        loss, next_values = np.vdot(errors, self.slopes) / 2, target_values[histories.next_prefix_index.numpy()]
        self.outputs = [np.asarray(array) for array in (prefix_values, loss, predictions, next_values)]

    def backward(self, values_grad: th.Tensor, loss_grad: float) -> list[th.Tensor]:
        """Return the gradients of ``parameters``, given those of the first two outputs."""
        weights = np.concatenate([values_grad.numpy(), loss_grad * self.slopes])[:, 0]
        grad = np.bincount(self.indices.ravel(), weights, 1 + self.forward_pass.output.shape[0])[1:]
        terms_grad = th.from_numpy(_accumulate_sequences(grad, self.shapes, -1).astype(np.float32)[:, None])
        return self.forward_pass.backward(terms_grad, to_input=False, to_parameters=True)[1]

    def set_gradients(self, reg_coef: float, values_grad: th.Tensor, weight: float) -> None:
        """Set H's gradients without autograd; see ``HistoryTerms.set_gradients``."""
        assign_grads(self.optimizer, self.parameters, self.backward(values_grad, reg_coef * weight))

    def attach_to_graph(self) -> tuple[th.Tensor, ...]:
        """Return ``outputs`` as tensors, with the first two differentiable."""
        return *_SingletonNode.apply(self, *self.parameters), *map(th.from_numpy, self.outputs[2:])


class _SingletonNode(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward_pass: SingletonPass, *parameters: th.Tensor) -> Any:
        ctx.forward_pass = forward_pass
        return tuple(map(th.from_numpy, forward_pass.outputs[:2]))

    @staticmethod
    def backward(ctx: Any, values_grad: th.Tensor, loss_grad: th.Tensor) -> Any:
        return None, *ctx.forward_pass.backward(values_grad, loss_grad.item())


def start_singleton_pass(model: HistoryModel, target: HistoryModel, histories: Histories) -> SingletonPass | None:
    """Return the pass of ``model`` and ``target`` over ``histories``; None unless both can be fused."""
    if (layers := _extract_term(model, model.optimizer)) and (target_layers := _extract_term(target)):
        return SingletonPass(model, layers, target_layers, histories)
    return None
