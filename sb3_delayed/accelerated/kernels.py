"""Matrix products on the faster of torch's CPU backends, outside autograd."""

from typing import Any

import numpy as np
import torch as th

# On AMD processors, torch's default BLAS leaves AVX-512 unused, and oneDNN is twice as fast. With AVX2 it is slower.
_CPU = th.cpu.get_capabilities()
PREFER_ONEDNN = th.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
# Below this many multiplications, or with fewer columns, oneDNN's set-up outweighs its speed.
ONEDNN_MIN_WORK, ONEDNN_MIN_WIDTH = 1_500_000, 16
# oneDNN compiles a kernel for each new shape, in the time of 20 products. The row counts of H's batches vary freely,
# so a dimension above the first constant has to be a multiple of the second.
ONEDNN_MAX_FREE_SIZE, ONEDNN_SIZE_MULTIPLE = 512, 32


def skip_autograd() -> Any:
    """Return a context in which operations skip autograd's bookkeeping, part of which remains under ``no_grad``."""
    return th._C._AutoDispatchBelowADInplaceOrView()


def wrap_scalar(value: float | np.floating) -> th.Tensor:
    """Return ``value`` as a new scalar tensor, in a third of the time of ``th.tensor``."""
    return th.from_numpy(np.array(value, np.float32))


def _prefers_onednn(x: th.Tensor, outputs: int) -> bool:
    rows, width = x.shape
    return (
        rows * width * outputs >= ONEDNN_MIN_WORK
        and min(rows, width, outputs) >= ONEDNN_MIN_WIDTH
        and ((size := max(rows, width)) <= ONEDNN_MAX_FREE_SIZE or size % ONEDNN_SIZE_MULTIPLE == 0)
        and bool(th.backends.mkldnn.enabled)
    )


def apply_linear(x: th.Tensor, weight: th.Tensor, bias: th.Tensor, relu: bool = False) -> th.Tensor:
    """Return ``x @ weight.T + bias``, then a ReLU if asked. Not differentiable."""
    if PREFER_ONEDNN and _prefers_onednn(x, weight.shape[0]):
        return th.ops.mkldnn._linear_pointwise.default(x, weight, bias, "relu" if relu else "none", [], "")
    return (th._addmm_activation if relu else th.addmm)(bias, x, weight.t())


def multiply_matrices(a: th.Tensor, b: th.Tensor) -> th.Tensor:
    """Return ``a @ b``. Not differentiable."""
    if PREFER_ONEDNN and _prefers_onednn(a, b.shape[1]):
        return th.ops.mkldnn._linear_pointwise.default(a, b.t(), None, "none", [], "")
    return th.mm(a, b)


def compute_weight_grad(grad: th.Tensor, x: th.Tensor) -> th.Tensor:
    """Return ``grad.T @ x``. With AVX-512, it is fastest when the narrower matrix is the one that is transposed."""
    if PREFER_ONEDNN and 2 * x.shape[1] < grad.shape[1]:
        return multiply_matrices(x.t(), grad).t().contiguous()
    return multiply_matrices(grad.t(), x)
