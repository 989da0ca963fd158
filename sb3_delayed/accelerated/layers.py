"""Linear, ReLU, Tanh and batch renormalization modules as layers with explicit gradients."""

from typing import Any

import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import nn

from sb3_delayed.accelerated.kernels import apply_linear, compute_weight_grad, multiply_matrices

#: the gradient of a layer's input, and those of its weight and bias
type Gradients = tuple[th.Tensor, tuple[th.Tensor, ...]]


class Layer:
    """A Linear module, and its activation. An instance serves one forward pass and its backward pass."""

    #: ``nn.ReLU``, ``nn.Tanh`` or None
    activation: type[nn.Module] | None = None
    #: whether a row's output depends on the other rows
    mixes_rows = False

    def __init__(self, weight: th.Tensor, bias: th.Tensor) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: th.Tensor) -> th.Tensor:
        """Return the output for ``x``, (batch, features)."""
        output = apply_linear(x, self.weight, self.bias, relu=self.activation is nn.ReLU)
        return output.tanh_() if self.activation is nn.Tanh else output

    def backward_activation(self, grad: th.Tensor, output: th.Tensor, out: th.Tensor) -> th.Tensor:
        """Write the gradient before the activation to ``out``, given that of ``output``, and return it."""
        if self.activation is nn.ReLU:
            return th.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=out)
        return th.ops.aten.tanh_backward.grad_input(grad, output, grad_input=out)

    def backward(self, grad: th.Tensor, x: th.Tensor, to_input: bool, to_parameters: bool) -> Gradients:
        """Return the gradients that ``to_input`` and ``to_parameters`` select, given that before any activation."""
        grads = (compute_weight_grad(grad, x), grad.sum(0)) if to_parameters else ()
        return multiply_matrices(grad, self.weight) if to_input else grad, grads


class RenormLayer(Layer):
    """
    A ``BatchRenorm1d`` module, as weight · (x − mean + shift) · inverse_std + bias.

    In training mode, it updates the module's running statistics. After the module's warm-up, shift = d·√variance / r
    and inverse_std = (variance / r² + ε)^(−1/2), where r and d are the corrections of Ioffe (2017).
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module._parameters["scale"], module._parameters["bias"])
        self.module, self.mixes_rows = module, module.training

    def forward(self, x: th.Tensor) -> th.Tensor:
        module = self.module
        running_mean, running_variance, step_count = map(module._buffers.get, ("ra_mean", "ra_var", "steps"))
        self.shift: th.Tensor | None = None
        mean, variance = x.sum(0).div_(len(x)) if self.mixes_rows else running_mean, running_variance
        centered = self.centered = x - mean
        if self.mixes_rows:
            variance = self.variance = (centered * centered).sum(0).div_(len(x) - 1)
            if step_count.item() > module.warmup_steps:
                inverse_running_std = (running_variance + module.eps).rsqrt_()
                r = (variance + module.eps).sqrt_().mul_(inverse_running_std).clamp_(1 / module.rmax, module.rmax)
                d = (mean - running_mean).mul_(inverse_running_std).clamp_(-module.dmax, module.dmax)
                self.r_squared, self.shift = r * r, d.mul_(variance.sqrt()).div_(r)
                variance = variance / self.r_squared
            running_mean.lerp_(mean, module.momentum)
            running_variance.lerp_(self.variance, module.momentum)
            step_count.add_(1)
        self.inverse_std = (variance + module.eps).rsqrt_()
        self.slope = self.weight * self.inverse_std
        return th.addcmul(
            self.bias if self.shift is None else self.bias + self.slope * self.shift, centered, self.slope
        )

    def backward(self, grad: th.Tensor, x: th.Tensor, to_input: bool, to_parameters: bool) -> Gradients:
        if not (self.mixes_rows or to_parameters):
            return grad * self.slope, ()
        bias_grad, weight_grad = grad.sum(0), (grad * self.centered).sum(0)
        if self.shift is not None:
            weight_grad.addcmul_(bias_grad, self.shift)
        weight_grad *= self.inverse_std
        if to_input and self.mixes_rows:
            # Twice the variance's gradient, over the slope.
            variance_grad = (weight_grad * self.inverse_std).neg_()
            if self.shift is not None:
                variance_grad.div_(self.r_squared).addcdiv_(bias_grad * self.shift, self.variance)
            grad = th.addcmul(grad, self.centered, variance_grad, value=1 / (len(grad) - 1))
            grad.sub_(bias_grad, alpha=1 / len(grad)).mul_(self.slope)
        elif to_input:
            grad = grad * self.slope
        return grad, (weight_grad, bias_grad) if to_parameters else ()


def extract_layers(network: Any) -> list[Layer] | None:
    """Return the layers of a module, or of a list of modules; None if it has a module that no layer implements."""
    if type(network) is not list:
        network = network._modules.values() if type(network) is nn.Sequential else [network]
    layers: list[Layer] = []
    for module in network:
        if type(module) is nn.Linear and (bias := module._parameters["bias"]) is not None:
            layers.append(Layer(module._parameters["weight"], bias))  # type: ignore[arg-type]
        elif type(module) in (nn.ReLU, nn.Tanh) and layers and type(layers[-1]) is Layer and not layers[-1].activation:
            layers[-1].activation = type(module)
        elif type(module) is BatchRenorm1d and module.affine:
            layers.append(RenormLayer(module))
        else:
            return None
    return layers or None
