"""Forward and backward passes of stacks of fused layers, with or without autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_delayed.accelerated.kernels import skip_autograd
from sb3_delayed.accelerated.layers import Layer, extract_layers

SKIP_ROWS_MIN_WORK = 4_000_000
#: the count of the rows that are kept is rounded up to a multiple of this, so that few shapes occur
KEPT_ROWS_MULTIPLE = 8


def forward_layers(layers: Sequence[Layer], x: th.Tensor) -> list[th.Tensor]:
    """Return the input, then each layer's output."""
    activations = [x]
    with skip_autograd():
        for layer in layers:
            activations.append(layer.forward(activations[-1]))
    return activations


def backward_layers(
    layers: Sequence[Layer], activations: Sequence[th.Tensor], grad: th.Tensor, to_input: bool, to_parameters: bool
) -> tuple[th.Tensor, list[th.Tensor]]:
    """Return the gradients of the input and of each weight and bias, where ``to_input`` and ``to_parameters``."""
    grads: list[th.Tensor] = []
    for depth in reversed(range(len(layers))):
        if (layer := layers[depth]).activation:
            out = th.empty_like(grad) if depth == len(layers) - 1 else grad  # keep the caller's tensor intact
            grad = layer.backward_activation(grad, activations[depth + 1], out)
        grad, grads[:0] = layer.backward(grad, activations[depth], to_input or depth > 0, to_parameters)
    return grad, grads


def list_parameters(layers: Sequence[Layer]) -> list[th.Tensor]:
    """Return each weight and bias, in the order of ``backward_layers``."""
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def _concatenate_outputs(outputs: list[th.Tensor]) -> th.Tensor:
    return outputs[0] if len(outputs) == 1 else th.cat(outputs, dim=1)


class ParallelPass:
    """
    A forward pass of several stacks of layers on one input, which keeps what its backward pass needs.

    :param x: (batch, features)
    """

    def __init__(self, stacks: Sequence[Sequence[Layer]], x: th.Tensor) -> None:
        self.stacks, self.all_activations = stacks, [forward_layers(layers, x) for layers in stacks]
        #: the stacks' outputs, concatenated
        self.output = _concatenate_outputs([activations[-1] for activations in self.all_activations])

    def backward(self, grad: th.Tensor, to_input: bool, to_parameters: bool) -> tuple[Any, list[th.Tensor]]:
        """Return the gradient of the input if ``to_input``, and those of the parameters if ``to_parameters``."""
        total, grads = None, []
        widths = [activations[-1].shape[1] for activations in self.all_activations]
        with skip_autograd():
            output_grads = [part.contiguous() for part in (grad.split_with_sizes(widths, 1) if widths[1:] else [grad])]
            for layers, activations, output_grad in zip(self.stacks, self.all_activations, output_grads, strict=True):
                rows = None if to_parameters or len(widths) == 1 else _find_rows_with_gradient(layers, output_grad)
                if rows is not None:  # the first and last activations are not read
                    hidden = [
                        tensor.index_select(0, rows)
                        for tensor in activations[1 : None if layers[-1].activation else -1]
                    ]
                    output_grad, activations = output_grad.index_select(0, rows), [activations[0], *hidden]
                input_grad, parameter_grads = backward_layers(layers, activations, output_grad, to_input, to_parameters)
                grads += parameter_grads
                if not to_input:
                    continue
                if rows is None:
                    total = input_grad if total is None else total.add_(input_grad)
                else:
                    total = grad.new_zeros(grad.shape[0], input_grad.shape[1]) if total is None else total
                    total.index_add_(0, rows, input_grad)
        return total, grads


class _ParallelNode(th.autograd.Function):
    """A ``ParallelPass`` as an autograd node. Parameters get gradients only if they are also passed as ``tracked``."""

    @staticmethod
    def forward(ctx: Any, x: th.Tensor, stacks: Sequence[Sequence[Layer]], *tracked: th.Tensor) -> th.Tensor:
        ctx.forward_pass = ParallelPass(stacks, x)
        return ctx.forward_pass.output.detach()  # a node that held its own output would leak

    @staticmethod
    def backward(ctx: Any, grad: th.Tensor) -> Any:
        to_input, _, *tracked = ctx.needs_input_grad
        input_grad, grads = ctx.forward_pass.backward(grad, to_input, bool(tracked))
        return input_grad, None, *grads


def _find_rows_with_gradient(layers: Sequence[Layer], grad: th.Tensor) -> th.Tensor | None:
    """Return rows that include all with a gradient, as under a minimum over critics; None if the network is small."""
    rows, width = grad.shape
    if width > 1 or rows * layers[-1].weight.shape[-1] ** 2 < SKIP_ROWS_MIN_WORK:
        return None
    if any(layer.mixes_rows for layer in layers):
        return None
    is_zero = grad.numpy()[:, 0] == 0
    count = rows - np.count_nonzero(is_zero)
    return th.from_numpy(is_zero.argsort(kind="stable")[: count + -count % KEPT_ROWS_MULTIPLE])


def forward_networks(networks: Sequence[nn.Module], x: th.Tensor, frozen: bool = False) -> th.Tensor:
    """
    Return the outputs of ``networks`` on ``x``, concatenated. Networks with other layers are called as they are.

    :param x: (batch, features)
    :param frozen: whether only the gradient of ``x`` is needed
    """
    stacks = [layers for network in networks if (layers := extract_layers(network))]
    if len(stacks) < len(networks):
        return _concatenate_outputs([network(x) for network in networks])
    if not th.is_grad_enabled():
        return ParallelPass(stacks, x).output
    tracked = [] if frozen else [parameter for layers in stacks for parameter in list_parameters(layers)]
    return _ParallelNode.apply(x, stacks, *tracked)
