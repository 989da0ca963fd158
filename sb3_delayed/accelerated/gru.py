"""A GRU over whole sequences as one autograd node. On a CPU, torch's own records a dozen nodes for every time step."""

from typing import Any

import torch as th
from torch import nn
from torch.autograd.function import once_differentiable

from sb3_delayed.accelerated.kernels import apply_linear, compute_weight_grad, multiply_matrices


class _Recurrence(th.autograd.Function):
    """
    The equations of ``nn.GRUCell``, from a zero state, with only what depends on the last state left in the loop.

    With a = W_ih·x + b_ih and g = W_hh·h + b_hh, each in thirds:
    (r, z) = σ(a₁₂ + g₁₂), n = tanh(a₃ + r·g₃), h' = n + z·(h − n).
    """

    @staticmethod
    def forward(ctx: Any, x: th.Tensor, w_ih: th.Tensor, b_ih: th.Tensor, w_hh: th.Tensor, b_hh: th.Tensor) -> Any:
        time, batch, _ = x.shape
        size = w_hh.shape[1]
        # Gates come first, (3, batch, size), so that each is contiguous: elementwise kernels are faster on it.
        gates = apply_linear(x.flatten(0, 1), w_ih, b_ih).view(time, batch, 3, size).transpose(1, 2).contiguous()
        n = gates[:, 2].clone()
        gates[:, 2] = 0
        gates += b_hh.view(3, 1, size)
        weights = w_hh.view(3, size, size).transpose(1, 2).contiguous()
        states = x.new_zeros(time + 1, batch, size)
        r, z, g3 = gates.unbind(1)
        h, *later = states.unbind()
        tripled = states[:-1, None].expand(-1, 3, -1, -1)
        for gates_t, h3, rz, r_t, z_t, g3_t, n_t, h_next in zip(
            gates, tripled, gates[:, :2], r, z, g3, n, later, strict=True
        ):
            gates_t.baddbmm_(h3, weights)
            rz.sigmoid_()
            h = th.lerp(n_t.addcmul_(r_t, g3_t).tanh_(), h, z_t, out=h_next)
        ctx.save_for_backward(x, w_ih, w_hh, gates, n, states)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: th.Tensor) -> Any:
        x, w_ih, w_hh, gates, n, states = ctx.saved_tensors
        time, batch, size = n.shape
        r, z, g3 = gates.unbind(1)
        previous = states[:-1]
        # The slopes of h' with respect to a₃ and to g need no loop.
        keep = 1 - z
        slope_a3 = th.ops.aten.tanh_backward(keep, n)
        slopes = [th.ops.aten.sigmoid_backward(slope_a3 * g3, r), (previous - n).mul_(z).mul_(keep), slope_a3 * r]
        grad_g = th.stack(slopes, dim=2)  # (time, batch, 3, size); scaled by the state's gradient below
        grad_h = grad.clone(memory_format=th.contiguous_format)
        h_t, wide_h_t, g_t, flat_g_t, z_t = (
            t.unbind() for t in (grad_h, grad_h[:, :, None], grad_g, grad_g.flatten(2), z)
        )
        for t in reversed(range(time)):
            g_t[t].mul_(wide_h_t[t])
            if t > 0:
                h_t[t - 1].addcmul_(h_t[t], z_t[t]).addmm_(flat_g_t[t], w_hh)
        flat = grad_g.view(time * batch, 3 * size)
        grad_w_hh, grad_b_hh = compute_weight_grad(flat, previous.flatten(0, 1)), flat.sum(0)
        th.mul(grad_h, slope_a3, out=grad_g[:, :, 2])  # which turns it into the gradient of a
        grad_x = multiply_matrices(flat, w_ih).view_as(x)
        return grad_x, compute_weight_grad(flat, x.flatten(0, 1)), flat.sum(0), grad_w_hh, grad_b_hh


def unroll_gru(cell: nn.GRUCell, inputs: th.Tensor) -> th.Tensor:
    """Run ``cell`` from a zero state over ``inputs``, (time, batch, input), and return every state."""
    return _Recurrence.apply(inputs, cell.weight_ih, cell.bias_ih, cell.weight_hh, cell.bias_hh)
