"""Randomized Return Decomposition (Ren et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.optim import Optimizer

from sb3_delayed.algorithms.interval_algorithm import IntervalAlgorithm
from sb3_delayed.data.batches import TransitionBatch, map_observations, to_tensor
from sb3_delayed.data.index import END, IntervalIndex
from sb3_delayed.data.normalization import normalize_without_clipping
from sb3_delayed.data.sampling import sample_indices, subsample_intervals
from sb3_delayed.data.storage import take_steps
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.signatures import inherit_signature
from sb3_delayed.validation import check_boolean, check_integer


def compute_rrd_loss(
    predictions: th.Tensor,
    interval_index: th.Tensor,
    counts: th.Tensor,
    lengths: th.Tensor,
    rewards: th.Tensor,
    unbiased: bool,
) -> th.Tensor:
    """
    Return the mean over intervals of (mean prediction − R/T)², less (v/K)(1 − K/T) if ``unbiased``.

    :param predictions: (steps,): the predicted rewards of the steps sampled
    :param interval_index: (steps,): the interval of each
    :param counts: (intervals,): K, the steps sampled from each interval, without replacement
    :param lengths: (intervals,): T
    :param rewards: (intervals,): R
    :param unbiased: subtract the part of the error that comes from sampling K of T; v is the sample variance
    """
    means = th.zeros_like(rewards).index_add(0, interval_index, predictions) / counts
    errors = (means - rewards / lengths).square()
    if unbiased:
        squares = th.zeros_like(rewards).index_add(0, interval_index, (predictions - means[interval_index]).square())
        errors = errors - squares / (counts - 1).clamp(min=1) / counts * (1 - counts / lengths)
    return errors.mean()


def sample_subsets(index: IntervalIndex, subset_size: int, step_count: int) -> tuple[np.ndarray, ...]:
    """
    Sample up to ``subset_size`` distinct steps from each of as many rewarded intervals as give ``step_count`` steps.

    :return: the flat indices of the steps; and for each interval, its number of steps and the flat index of its last
    """
    intervals = index.get_intervals(sample_indices(index, step_count, index.has_interval_reward))
    counts = np.minimum(intervals.lengths, subset_size)
    intervals = intervals.select(counts.cumsum() - counts < step_count)
    offsets, counts = subsample_intervals(intervals.lengths, subset_size, np.random, stratified=False)
    indices = intervals.first.repeat(counts) + offsets * index.stride
    return index.to_flat(indices), counts, index.to_flat(index.get_last(intervals))


class RewardModel(nn.Module):
    """A step's reward, from (s, a, s − s')."""

    optimizer: Optimizer

    def __init__(self, policy: BasePolicy, net_arch: Sequence[int]) -> None:
        super().__init__()
        self.encoder = StepEncoder.from_policy(policy)
        self.network = nn.Sequential(*create_mlp(self.encoder.step_dim + self.encoder.features_dim, 1, list(net_arch)))

    def forward(self, observations: PyTorchObs, actions: th.Tensor, next_observations: PyTorchObs) -> th.Tensor:
        state, next_state = map(self.encoder.extract_features, (observations, next_observations))
        return self.network(th.cat([state, actions, state - next_state], dim=1)).squeeze(1)


@inherit_signature
class RRD(IntervalAlgorithm, SAC):
    """
    SAC on a learned reward, fitted so that its mean over a random part of each interval matches the interval reward's.

    It takes every argument of SB3's ``SAC``, and these keywords.

    :param subset_size: K, the most steps sampled from one interval; on shorter intervals the fit is plain least squares
    :param unbiased: remove the variance penalty that sampling a subset adds to the loss
    :param reward_batch_size: about how many steps each update of the reward model reads
    :param reward_net_arch: the reward model's hidden layers
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *args: Any,
        subset_size: int = 64,
        unbiased: bool = False,
        reward_batch_size: int = 256,
        reward_net_arch: Sequence[int] = (256, 256),
        **kwargs: Any,
    ) -> None:
        self.subset_size = subset_size
        self.unbiased = unbiased
        self.reward_batch_size = reward_batch_size
        self.reward_net_arch = reward_net_arch
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_integer("subset_size", self.subset_size, 2 if check_boolean("unbiased", self.unbiased) else 1)
        check_integer("reward_batch_size", self.reward_batch_size, 1)
        if self.optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage=True loses each episode's last observation, which RRD reads: set it to False."
            )
        super()._setup_model()
        with th.random.fork_rng(devices=[]):  # so that SAC gets the random numbers that it would in SB3
            self.reward_model = RewardModel(self.policy, self.reward_net_arch).to(self.device)
        self.reward_model.optimizer = self._make_optimizer(self.reward_model.parameters())

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "reward_model", "reward_model.optimizer"], variables

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates of SAC and of the reward model."""
        update_learning_rate(self.reward_model.optimizer, self.lr_schedule(self._current_progress_remaining))
        self._train_on(self._sample_batch, gradient_steps, batch_size, self.reward_model.optimizer)

    def _predict_rewards(self, flat: np.ndarray) -> th.Tensor:
        buffer, env = self.replay_buffer, self._vec_normalize_env
        observations, next_observations = (
            map_observations(lambda array: to_tensor(array, self.device), buffer._normalize_obs(arrays, env))
            for arrays in (take_steps(buffer.observations, flat), buffer.take_next_observations(flat))
        )
        return self.reward_model(
            observations, to_tensor(take_steps(buffer.actions, flat), self.device), next_observations
        )

    @th.no_grad()
    def _compute_labels(self, flat: np.ndarray, env: VecNormalize | None) -> np.ndarray:
        buffer = self.replay_buffer
        immediate_rewards = buffer.get_rewards(flat, env) * (buffer.index.flags.take(flat) & END == 0)
        return immediate_rewards + self._predict_rewards(flat).cpu().numpy()

    def _sample_batch(self, batch_size: int) -> tuple[TransitionBatch, HistoryTerms, Metrics]:
        buffer, env = self.replay_buffer, self._vec_normalize_env
        indices = buffer.sample_history_indices(batch_size)
        batch = buffer.sample_transitions(indices, env, self.gamma, self.n_steps, self._compute_labels)[0]
        flat, counts, last = sample_subsets(buffer.index, self.subset_size, self.reward_batch_size)
        if len(flat) == 0:  # no interval has received a reward yet
            return batch, HistoryTerms(), {}
        interval_index = to_tensor(np.arange(len(counts)).repeat(counts), self.device)
        table = [counts, buffer.index.offsets[last] + 1, normalize_without_clipping(buffer.rewards.take(last), env)]
        sizes, lengths, rewards = to_tensor(np.array(table, np.float32), self.device)
        loss = compute_rrd_loss(self._predict_rewards(flat), interval_index, sizes, lengths, rewards, self.unbiased)
        # The loss shares no parameter with the critics', so their backward pass and step serve it too.
        return batch, HistoryTerms(regularizer=loss, optimizers=(self.reward_model.optimizer,)), {"reward_loss": loss}
