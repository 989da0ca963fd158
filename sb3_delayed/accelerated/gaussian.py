"""SAC's actor, with its squashed Gaussian output, as one fused pass. NumPy is faster on its small arrays."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from sb3_delayed.accelerated.kernels import skip_autograd
from sb3_delayed.accelerated.layers import Layer
from sb3_delayed.accelerated.passes import backward_layers, forward_layers, list_parameters

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def squash_gaussian(mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return tanh(mean + std · noise), the clamped log standard deviations, and std · noise."""
    log_std = np.minimum(np.maximum(log_std, LOG_STD_MIN), LOG_STD_MAX)
    offset = np.exp(log_std) * noise
    return np.tanh(offset + mean), log_std, offset


class GaussianPass:
    """
    A forward pass of an actor on batches of one size. Its backward pass is for the first batch alone.

    :param batches: the features of each batch
    :param hidden: the layers before the heads
    :param heads: the layers of the mean and of the log standard deviation
    :param epsilon: added to the slope of tanh under the logarithm
    """

    def __init__(self, batches: list[th.Tensor], hidden: list[Layer], heads: list[Layer], epsilon: float) -> None:
        self.parameters = list_parameters(hidden + heads)
        w_mean, b_mean, w_std, b_std = self.parameters[-4:]
        batch_count, row_count, action_count = len(batches), batches[0].shape[0], w_mean.shape[0]
        with skip_autograd():
            self.layers = [*hidden, Layer(th.cat([w_mean, w_std]), th.cat([b_mean, b_std]))]
            *activations, output = forward_layers(self.layers, th.cat(batches))
            self.activations = [activation[:row_count] for activation in activations]
        # The arrays are (batches, rows, actions). Each batch has its own call, so that a seed gives SB3's noise.
        noise = np.array([output.new_empty(row_count, action_count).normal_().numpy() for _ in batches])
        mean, unclamped = output.numpy().reshape(batch_count, row_count, 2, -1).transpose(2, 0, 1, 3).copy()
        actions, log_std, offset = squash_gaussian(mean, unclamped, noise)

        slope = 1 - actions * actions
        padded_slope = slope + epsilon
        # The density of the noise, divided by the Jacobians of the scaling and of tanh.
        terms = -0.5 * noise * noise - LOG_SQRT_2PI - log_std - np.log(padded_slope)
        log_prob = np.add.reduce(terms, 2, keepdims=True)
        self.intermediates = (log_std[0] == unclamped[0], actions[0], offset[0], slope[0], padded_slope[0])
        #: for each batch in turn: the actions, and a column of their log-probabilities
        self.outputs = [th.from_numpy(array[i]) for i in range(batch_count) for array in (actions, log_prob)]

    def backward(
        self, actions_grad: np.ndarray, log_prob_grad: np.ndarray | float, to_input: bool
    ) -> tuple[Any, list[th.Tensor]]:
        """Return the gradient of the first batch if ``to_input``, and those of ``parameters``."""
        is_unclamped, actions, offset, slope, padded_slope = self.intermediates
        mean_grad = (actions_grad + 2 * log_prob_grad * actions / padded_slope) * slope
        log_std_grad = (mean_grad * offset - log_prob_grad) * is_unclamped
        grad = th.from_numpy(np.concatenate([mean_grad, log_std_grad], 1))
        with skip_autograd():
            input_grad, (*grads, weight_grad, bias_grad) = backward_layers(
                self.layers, self.activations, grad, to_input, True
            )
            count = actions.shape[1]
            grads += weight_grad[:count], bias_grad[:count], weight_grad[count:], bias_grad[count:]
        return input_grad if to_input else None, grads


class _GaussianNode(th.autograd.Function):
    """The actions and log-probabilities of a ``GaussianPass``'s first batch, as an autograd node."""

    @staticmethod
    def forward(ctx: Any, forward_pass: GaussianPass, x: th.Tensor, *parameters: th.Tensor) -> Any:
        ctx.forward_pass = forward_pass
        return tuple(output.detach() for output in forward_pass.outputs[:2])

    @staticmethod
    def backward(ctx: Any, actions_grad: Any, log_prob_grad: Any) -> Any:
        to_input = ctx.needs_input_grad[1]
        input_grad, grads = ctx.forward_pass.backward(actions_grad.numpy(), log_prob_grad.numpy(), to_input)
        return None, input_grad, *grads


def attach_to_graph(forward_pass: GaussianPass, x: th.Tensor) -> tuple[th.Tensor, ...]:
    """Return the ``outputs`` of a pass whose first batch is ``x``, with the first two differentiable."""
    return *_GaussianNode.apply(forward_pass, x, *forward_pass.parameters), *forward_pass.outputs[2:]
