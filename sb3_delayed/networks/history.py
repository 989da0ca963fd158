"""The networks that H can be (section 4.1 and appendix D.1)."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_delayed.accelerated import can_accelerate, forward_networks, unroll_gru
from sb3_delayed.validation import check_choice, check_integer, import_object, is_import_path


def forward_mlp(network: nn.Module, x: th.Tensor) -> th.Tensor:
    """Return ``network(x)`` for a batch of vectors, on the accelerated path if the gate accepts the network."""
    return forward_networks([network], x) if can_accelerate([network]) else network(x)


class HistoryNetwork(nn.Module, ABC):
    """
    Base class of H. A subclass implements ``forward``, and may take more arguments, given in ``history_kwargs``.

    :param step_dim: size of one step: the observation's features, then the action
    """

    __module__ = "sb3_delayed"  # pickled subclasses name the public path

    #: λ, for users who leave ``reg_coef`` at None
    default_reg_coef: float = 0.5
    #: whether H is a sum of one term for each step, so that a sample of a long interval's steps can stand for it
    stepwise: bool = False
    #: whether the network can fit any reward; ``RewardRedistributor`` then standardizes the observations that it
    #: passes, and centers the rewards
    is_generic: bool = False

    def __init__(self, step_dim: int) -> None:
        super().__init__()
        self.step_dim = step_dim

    @abstractmethod
    def forward(self, steps: th.Tensor) -> th.Tensor:
        """
        H of every prefix. Entry t may depend on steps 0 to t alone: later ones are the future, or padding.

        :param steps: (sequences, time, step_dim)
        :return: (sequences, time)
        """

    def output_layers(self) -> list[nn.Linear]:
        """Return the layers that H is proportional to: scaling all their weights and biases must scale H alike."""
        return []

    def start_at_zero(self) -> None:
        """Make H zero everywhere, if the network can: under ``spread``, its initial noise would count as reward."""
        for layer in self.output_layers():
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)


class PairwiseHistory(HistoryNetwork):
    """
    Pairwise-K: a sum of terms for single steps, and for pairs of steps from 1 to ``k`` apart.

    :param k: the widest gap
    :param net_arch: hidden layers of each term; by default 2 × 64 up to ``k=1``, and 2 × 48 beyond
    :param activation_fn: their activation
    """

    is_generic = True

    def __init__(
        self,
        step_dim: int,
        k: int = 1,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(step_dim)
        self.k = check_integer("k", k, 0)
        self.stepwise = k == 0
        self.default_reg_coef = {0: 0.05, 1: 0.5}.get(k, 5.0)
        widths = [64 if k <= 1 else 48] * 2 if net_arch is None else list(net_arch)
        self.terms: Any = nn.ModuleList(
            nn.Sequential(*create_mlp(step_dim * (2 if gap else 1), 1, widths, activation_fn)) for gap in range(k + 1)
        )

    def forward(self, steps: th.Tensor) -> th.Tensor:
        count, time, _ = steps.shape
        single, *pairs = self.terms
        increments = forward_mlp(single, steps.flatten(0, 1)).view(count, time)
        for gap, term in enumerate(pairs[: time - 1], start=1):
            inputs = th.cat([steps[:, :-gap], steps[:, gap:]], dim=2)
            increments = increments + nn.functional.pad(
                forward_mlp(term, inputs.flatten(0, 1)).view(count, -1), (gap, 0)
            )
        return increments.cumsum(dim=1)

    def output_layers(self) -> list[nn.Linear]:
        return [term[-1] for term in self.terms]


class SingletonHistory(PairwiseHistory):
    """
    Singleton: a sum of one term b(s, a) for each step.

    :param net_arch: hidden layers of b
    :param activation_fn: their activation
    """

    def __init__(
        self, step_dim: int, net_arch: Sequence[int] = (64, 64), activation_fn: type[nn.Module] = nn.ReLU
    ) -> None:
        super().__init__(step_dim, 0, net_arch, activation_fn)


class GRUHistory(HistoryNetwork):
    """
    A dense layer, a GRU, and a linear read-out of its state.

    :param hidden_size: width of the dense layer and of the GRU
    """

    default_reg_coef = 5.0
    is_generic = True

    def __init__(self, step_dim: int, hidden_size: int = 48) -> None:
        super().__init__(step_dim)
        self.embed = nn.Sequential(nn.Linear(step_dim, check_integer("hidden_size", hidden_size, 1)), nn.ReLU())
        self.cell = nn.GRUCell(hidden_size, hidden_size)
        self.head = nn.Linear(hidden_size, 1)

    def compute_states(self, steps: th.Tensor) -> th.Tensor:
        """Return the GRU's state after each step, (sequences, time, hidden_size)."""
        inputs = self.embed(steps.transpose(0, 1))
        if can_accelerate([self.cell]):
            return unroll_gru(self.cell, inputs).transpose(0, 1)
        state = None
        return th.stack([state := self.cell(step, state) for step in inputs], dim=1)

    def forward(self, steps: th.Tensor) -> th.Tensor:
        return self.head(self.compute_states(steps).transpose(0, 1)).squeeze(2).t()

    def output_layers(self) -> list[nn.Linear]:
        return [self.head]


type History = str | type[HistoryNetwork]

HISTORIES: dict[str, type[HistoryNetwork]] = {
    "singleton": SingletonHistory,
    "pairwise": PairwiseHistory,
    "gru": GRUHistory,
}


def make_history(history: History, step_dim: int, options: dict[str, Any] | None) -> HistoryNetwork:
    """Build the network that an algorithm's ``history`` and ``history_kwargs`` describe."""
    if is_import_path(history):  # YAML has no other way to name a class
        history = import_object(str(history))
    if not (isinstance(history, type) and issubclass(history, HistoryNetwork)):
        history = HISTORIES[check_choice("history", history, HISTORIES, "a subclass of HistoryNetwork or its path")]
    signature = inspect.signature(history)
    try:
        signature.bind(step_dim, **(options or {}))
    except TypeError as error:
        raise ValueError(
            f"history_kwargs={options!r} does not fit {history.__name__}: "
            f"pass a dict with keys among {list(signature.parameters)[1:]}."
        ) from error
    return history(step_dim, **(options or {}))
