"""Q over the whole history (Eq. 11 and 12): the paper's Q-RNN, and the ablations of appendix C.2."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_delayed.algorithms.interval_algorithm import IntervalAlgorithm
from sb3_delayed.baselines import trajectory_critic as critics
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners import Learner
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations
from sb3_delayed.signatures import inherit_signature


class TrajectoryOperations(Operations):
    """Passes each transition's history to a ``TrajectoryCritic``."""

    def compute_values(self, critic: Any, batch: TransitionBatch, actions: th.Tensor, **options: bool) -> th.Tensor:
        assert batch.histories is not None
        prefix_index = batch.histories.prefix_index
        return critic.compute_q_values(batch.histories, prefix_index, batch.observations, actions, **options)

    def compute_next_values(self, critic: Any, batch: TransitionBatch, actions: th.Tensor) -> th.Tensor:
        assert batch.histories is not None
        prefix_index = batch.histories.next_prefix_index
        return critic.compute_q_values(batch.histories, prefix_index, batch.next_observations, actions)


class TrajectoryMixin(IntervalAlgorithm):
    """Makes a base algorithm's critics read each transition's history."""

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *args: Any,
        history: str = "gru",
        history_kwargs: dict[str, Any] | None = None,
        overlap: int = 0,
        **kwargs: Any,
    ) -> None:
        self.history = history
        self.history_kwargs = history_kwargs
        self.overlap = overlap
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        if not issubclass(self.policy_class, critics.TrajectoryPolicy):
            raise ValueError(
                f"policy={self.policy_class.__name__} has critics that read no history: pass a policy's name, or add "
                "sb3_delayed.baselines.trajectory_critic.TrajectoryPolicy as its first base class."
            )
        given = self.policy_kwargs  # the user's own dict, which load() compares with the saved one
        self.policy_kwargs = given | {"history": self.history, "history_kwargs": self.history_kwargs}
        super()._setup_model()
        self.policy_kwargs = given

    def _select_operations(self, learner: Learner, *own_optimizers: th.optim.Optimizer) -> Operations:
        return TrajectoryOperations()

    def _sample_batch(self, batch_size: int) -> tuple[TransitionBatch, HistoryTerms, Metrics]:
        return self._sample_histories(batch_size), HistoryTerms(), {}

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates, each on ``batch_size`` transitions and their histories."""
        self._train_on(self._sample_batch, gradient_steps, batch_size)


@inherit_signature
class TrajectorySAC(TrajectoryMixin, SAC):
    """
    SAC with critics Q(history ∘ (state, action)) that are not split into H and C.

    It takes every argument of SB3's ``SAC``, and these keywords.

    :param history: ``"gru"`` is the paper's Q-RNN; ``"singleton"`` and ``"pairwise"`` are its ablations
    :param history_kwargs: the network's options, such as ``dict(hidden_size=64)``
    :param overlap: how many steps before its interval a reward may depend on
    """

    policy_aliases: ClassVar = {
        "MlpPolicy": critics.SACMlpPolicy,
        "CnnPolicy": critics.SACCnnPolicy,
        "MultiInputPolicy": critics.SACMultiInputPolicy,
    }


@inherit_signature
class TrajectoryTD3(TrajectoryMixin, TD3):
    """``TrajectorySAC`` on TD3. It takes every argument of SB3's ``TD3``, and the same keywords."""

    policy_aliases: ClassVar = {
        "MlpPolicy": critics.TD3MlpPolicy,
        "CnnPolicy": critics.TD3CnnPolicy,
        "MultiInputPolicy": critics.TD3MultiInputPolicy,
    }
