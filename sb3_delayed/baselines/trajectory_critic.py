"""Critics over a whole history and the current step, with no split into H and C, and the policies that hold them."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_delayed.data.batches import Histories
from sb3_delayed.networks.history import GRUHistory, PairwiseHistory, make_history
from sb3_delayed.validation import check_choice


class RecurrentQ(GRUHistory):
    """Q-RNN. A history's state is the GRU's."""

    def append_step(self, states: th.Tensor, steps: th.Tensor) -> th.Tensor:
        """Return Q of each history followed by one more step, (batch, 1)."""
        return self.head(self.cell(self.embed(steps), states))


class PairwiseQ(PairwiseHistory):
    """Q-Pairwise-K and Q-Singleton. A history's state is its sum, then its last k steps, each with a 1 if it exists."""

    def compute_states(self, steps: th.Tensor) -> th.Tensor:
        """Return the state after each step, (sequences, time, state_dim)."""
        marked = nn.functional.pad(steps, (0, 1), value=1.0)
        lagged = [nn.functional.pad(marked, (0, 0, lag, 0))[:, : steps.shape[1]] for lag in range(self.k)]
        return th.cat([self(steps).unsqueeze(2), *lagged], dim=2)

    def append_step(self, states: th.Tensor, steps: th.Tensor) -> th.Tensor:
        """Return Q of each history followed by one more step, (batch, 1)."""
        single, *pairs = self.terms
        total, *lagged = states.split([1] + [self.step_dim + 1] * self.k, dim=1)
        total = total + single(steps)
        for term, earlier in zip(pairs, lagged, strict=True):
            total = total + earlier[:, -1:] * term(th.cat([earlier[:, :-1], steps], dim=1))
        return total


class TrajectoryCritic(BaseModel):
    """``n_critics`` Q-networks over histories. It takes the arguments of SB3's ``ContinuousCritic``."""

    features_extractor: BaseFeaturesExtractor

    def __init__(
        self,
        history: str,
        history_kwargs: dict[str, Any] | None,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        features_dim: int,
        n_critics: int,
        share_features_extractor: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.share_features_extractor = share_features_extractor
        layers = {"net_arch": net_arch, "activation_fn": activation_fn}
        forms: dict[str, tuple[Any, dict[str, Any]]] = {
            "gru": (RecurrentQ, {"hidden_size": 128}),
            "singleton": (PairwiseQ, {**layers, "k": 0}),
            "pairwise": (PairwiseQ, layers),
        }
        cls, defaults = forms[check_choice("history", history, forms)]
        step_dim = features_dim + get_action_dim(self.action_space)
        options = defaults | (history_kwargs or {})
        self.q_networks: Any = nn.ModuleList(make_history(cls, step_dim, options) for _ in range(n_critics))

    def _encode_steps(self, obs: PyTorchObs, actions: th.Tensor, frozen: bool = False) -> th.Tensor:
        with th.set_grad_enabled(th.is_grad_enabled() and not (frozen or self.share_features_extractor)):
            features = self.extract_features(obs, self.features_extractor)
        return th.cat([features, actions], dim=1)

    def forward(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        """Return each network's Q at the first step of an interval, with an empty history."""
        return tuple(network(self._encode_steps(obs, actions)[:, None]) for network in self.q_networks)

    def compute_q_values(
        self,
        histories: Histories,
        prefix_index: th.Tensor,
        obs: PyTorchObs,
        actions: th.Tensor,
        frozen: bool = False,
        first_only: bool = False,
    ) -> th.Tensor:
        """
        Return Q(history ∘ (obs, action)), (batch, critics).

        :param prefix_index: the index in ``histories`` of the history before each step
        :param frozen: only the gradient with respect to ``actions`` is needed
        :param first_only: evaluate just the first network
        """
        networks = list(self.q_networks)[: 1 if first_only else None]
        with th.set_grad_enabled(th.is_grad_enabled() and not frozen):
            past = self._encode_steps(histories.observations, histories.actions)
            states = [
                histories.scan(network.compute_states, past).index_select(0, prefix_index) for network in networks
            ]
        steps = self._encode_steps(obs, actions, frozen)
        return th.cat(
            [network.append_step(state, steps) for network, state in zip(networks, states, strict=True)], dim=1
        )


class TrajectoryPolicy(BasePolicy):
    """Mixin that gives a SAC or TD3 policy a ``TrajectoryCritic``."""

    critic_kwargs: dict[str, Any]

    def __init__(
        self, *args: Any, history: str = "gru", history_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.history_options: dict[str, Any] = {"history": history, "history_kwargs": history_kwargs}
        super().__init__(*args, **kwargs)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        options = self._update_features_extractor(self.critic_kwargs, features_extractor) | self.history_options
        return TrajectoryCritic(**options).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.history_options


class SACMlpPolicy(TrajectoryPolicy, sac.MlpPolicy):
    """``TrajectorySAC``'s policy for vector observations."""


class SACCnnPolicy(TrajectoryPolicy, sac.CnnPolicy):
    """``TrajectorySAC``'s policy for images."""


class SACMultiInputPolicy(TrajectoryPolicy, sac.MultiInputPolicy):
    """``TrajectorySAC``'s policy for Dict observations."""


class TD3MlpPolicy(TrajectoryPolicy, td3.MlpPolicy):
    """``TrajectoryTD3``'s policy for vector observations."""


class TD3CnnPolicy(TrajectoryPolicy, td3.CnnPolicy):
    """``TrajectoryTD3``'s policy for images."""


class TD3MultiInputPolicy(TrajectoryPolicy, td3.MultiInputPolicy):
    """``TrajectoryTD3``'s policy for Dict observations."""
