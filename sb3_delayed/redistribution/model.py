"""The reward model's operations on batches of intervals: observe, train and label."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_delayed.data.batches import IntervalBatch, to_tensor
from sb3_delayed.networks.history_model import HistoryModel
from sb3_delayed.redistribution.features import TransitionFeatures
from sb3_delayed.redistribution.history_term import HistoryTerm, ObservationStandardizer
from sb3_delayed.redistribution.last_step import LastStepModel
from sb3_delayed.redistribution.linear import RESIDUAL_LIMIT, LinearModel
from sb3_delayed.redistribution.regression import RunningCoefficient, compute_robust_scale
from sb3_delayed.redistribution.selection import ModelSelector
from sb3_delayed.redistribution.state import Statistics

#: the most intervals of one batch that the selector scores
MAX_SCORED_COUNT = 16


class FitState(Statistics):
    """All that a reward model has learned outside its network."""

    def __init__(self, observation_space: spaces.Space, features: TransitionFeatures, overlap: int) -> None:
        self.standardizer = ObservationStandardizer(observation_space)
        self.linear, self.last_step = LinearModel(features.factors, overlap > 0), LastStepModel(features)
        #: what the closed-form models subtract from observations; see ``TransitionFeatures.find_origin``
        self.origin = np.zeros(features.observation_width)
        self.selector = ModelSelector(features.variable_count)
        self.interval_count = self.step_count = self.next_solve_count = self.network_step_count = 0
        #: H's prediction of a step's reward is network_offset + network_scale × its increment
        self.network_offset, self.network_scale = 0.0, 0.0
        #: H's target is clipped at this distance from network_offset, per square root of the interval's length
        self.target_limit = np.inf
        #: the weight of H against the linear term, fitted to held-out intervals
        self.network_weight = RunningCoefficient(0.0, horizon=256)
        #: the weight of an interval's transfer in its reward; see ``IntervalBatch.sum_rows``
        self.transfer_weight = RunningCoefficient(0.5, horizon=8)


class RewardModel:
    """
    Predicts a step's reward by a weighted mean of a linear term and H's increment, each fitted to interval rewards.

    :param history_model: H
    :param overlap: how many steps before its interval a reward may depend on
    :param seed: for the model's own random numbers
    :param device: where H is
    """

    def __init__(self, history_model: HistoryModel, overlap: int, seed: int | None, device: th.device) -> None:
        self.history_model, self.overlap, self.device = history_model.to(device).eval(), overlap, device
        self.rng = np.random.RandomState(seed)
        #: whether to leave rewards where they arrive unless earlier steps help to predict them
        self.uses_selection = True
        #: whether to keep both terms as they are
        self.is_frozen = False
        self.metrics: dict[str, float] = {}

        encoder, network = history_model.encoder, history_model.network
        self._features = TransitionFeatures(encoder.observation_space, encoder.action_space)
        # Code written for SB3 expects float tensors in an entry of get_parameters() unless its name has "optim".
        self.optimizer_state = FitState(encoder.observation_space, self._features, overlap)
        if network.is_generic and type(encoder.features_extractor) in (FlattenExtractor, CombinedExtractor):
            self.optimizer_state.standardizer.enable()
        self._history_term = HistoryTerm(history_model, self.optimizer_state.standardizer, overlap, device)

        network.start_at_zero()
        has_extractor = any(True for _ in encoder.parameters())
        self.learning_rate = 3e-4 if has_extractor else 5e-3
        history_model.optimizer = th.optim.Adam(history_model.parameters(), self.learning_rate)
        self.batch_row_count = 256 if has_extractor else 2048
        self._initial_weights, self._initial_state = deepcopy(
            (history_model.state_dict(), self.optimizer_state.state_dict())
        )

    def reset(self) -> None:
        """Forget all that the model has learned."""
        limits = self.optimizer_state.standardizer.limits
        self.history_model.load_state_dict(self._initial_weights)
        self.history_model.optimizer.state.clear()
        self.optimizer_state.load_state_dict(self._initial_state)
        self.optimizer_state.standardizer.limits = limits

    @property
    def is_linear(self) -> bool:
        """Whether the linear term explains nearly all of the rewards, so that H has little to add."""
        state = self.optimizer_state
        return state.linear.unexplained_fraction < 0.05 and state.network_weight.value < 0.5

    @property
    def can_train(self) -> bool:
        """Whether ``train_network`` has an effect: H is not frozen, and the rewards per step have varied."""
        return not self.is_frozen and self.optimizer_state.network_scale != 0

    @property
    def training_rows_per_update(self) -> float:
        """How many rows of H's training one update of a learner earns."""
        return self.batch_row_count / (32 if self.is_linear else 8)

    @property
    def interval_count(self) -> int:
        """How many intervals the model has observed."""
        return self.optimizer_state.interval_count

    @property
    def redistributes(self) -> bool:
        """Whether rewards are redistributed, as opposed to staying where they arrive."""
        return not self.uses_selection or self.optimizer_state.selector.redistributes

    def predict_linear(self, batch: IntervalBatch, variables: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return the linear term's reward of each step, and each interval's sum and transfer."""
        state = self.optimizer_state
        groups = self._features.iterate_variables(batch, state.origin) if variables is None else [variables]
        terms = np.concatenate([state.linear.predict_rewards(group) for group in groups])
        return terms[batch.step_rows] if self.overlap else terms, *batch.sum_rows(terms, self.overlap)

    @th.no_grad()
    def predict_network(self, batch: IntervalBatch) -> tuple[np.ndarray, ...]:
        """Return H's reward of each step, and each interval's sum and transfer."""
        state, outputs = self.optimizer_state, self._history_term.compute_terms(batch)
        step_counts: Any = (1, batch.lengths, batch.context_lengths - batch.count_tail(self.overlap))
        return tuple(
            state.network_offset * count + state.network_scale * output.cpu().numpy().astype(np.float64)
            for count, output in zip(step_counts, outputs, strict=True)
        )

    def predict_rewards(self, batch: IntervalBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted reward of each step, and of each interval."""
        weight = self.optimizer_state.network_weight.value
        terms = [(1 - weight, self.predict_linear), (weight, self.predict_network)]
        parts = [[factor * part for part in predict(batch)] for factor, predict in terms if factor > 0]
        steps, sums, transfers = (np.sum(same_parts, axis=0) for same_parts in zip(*parts, strict=True))
        return steps, sums + self.optimizer_state.transfer_weight.value * transfers

    def label_intervals(self, batch: IntervalBatch, is_closed: np.ndarray) -> np.ndarray:
        """
        Return each step's prediction, plus a uniform part of what the predictions leave of its interval's reward.

        The labels of a closed interval sum to its reward; with overlap, those of an episode do. The steps of an open
        interval get the prediction alone.
        """
        labels, predictions = self.predict_rewards(batch)
        residuals = (batch.rewards - predictions) * is_closed
        uniform_parts = self.optimizer_state.linear.clip_residuals(residuals, batch.lengths)
        labels = labels + (uniform_parts / batch.lengths).repeat(batch.lengths)
        labels[batch.lengths.cumsum() - 1] += residuals - uniform_parts  # an outlier stays where it arrived
        return labels

    def observe_intervals(self, batch: IntervalBatch) -> None:
        """Score the models on new intervals, record them, and refit the closed-form parts when that is due."""
        state = self.optimizer_state
        if state.interval_count == 0:
            state.origin = self._features.find_origin(batch)
        variables = self._features.compute_variables(batch, state.origin)
        if not np.isfinite(variables).all():
            raise ValueError("An observation or an action is NaN or infinite. Find its source with VecCheckNan.")
        last_rows, is_long = batch.last_rows, batch.lengths > 1
        earlier_rows = last_rows[is_long] - self.rng.randint(1, batch.lengths[is_long])
        last, earlier = variables[:, last_rows], variables[:, earlier_rows]
        state.selector.end_timing.update(batch, last, earlier)
        if self.is_frozen:
            return
        self._score_intervals(batch, variables)
        state.interval_count += len(batch.lengths)
        state.step_count += int(batch.lengths.sum())
        state.standardizer.update(batch.observations)
        features = state.linear.compute_features(variables)
        sums = batch.sum_rows(features.T, self.overlap)
        state.linear.add_intervals(features, sums, batch.lengths, batch.rewards, self.rng)
        state.last_step.add_intervals(batch, last, earlier, self.rng)
        if state.interval_count >= state.next_solve_count:
            self.solve()

    def _score_intervals(self, batch: IntervalBatch, variables: np.ndarray) -> None:
        state = self.optimizer_state
        if state.interval_count == 0:
            return
        predictions, last_rows = self.update_network_weight(batch, variables), batch.last_rows
        scored = np.flatnonzero(batch.lengths + batch.context_lengths > 1)  # otherwise every model reads the same
        for i in scored[:: max(-(-len(scored) // MAX_SCORED_COUNT), 1)]:
            if (candidates := state.last_step.predict_reward(variables[:, last_rows[i]])) is not None:
                state.selector.update(batch.rewards[i], batch.terminated[i], predictions[i], candidates)

    def update_network_weight(self, batch: IntervalBatch, variables: np.ndarray | None = None) -> np.ndarray:
        """Fit the weight of H to intervals that neither term has seen. Return their predictions from before that."""
        state = self.optimizer_state
        _, sums, transfers = self.predict_linear(batch, variables)
        linear = sums + state.transfer_weight.value * transfers
        if state.network_step_count == 0:
            return linear
        _, sums, transfers = self.predict_network(batch)
        differences, weight = sums + state.transfer_weight.value * transfers - linear, state.network_weight.value
        residuals, root_lengths = (
            state.linear.clip_residuals(batch.rewards - linear, batch.lengths),
            np.sqrt(batch.lengths),
        )
        state.network_weight.update(differences / root_lengths, residuals / root_lengths, len(linear))
        return linear + weight * differences

    def solve(self) -> None:
        """Refit the closed-form parts, and the units of H's output, to the intervals observed so far."""
        state, network = self.optimizer_state, self.history_model.network
        state.next_solve_count = state.interval_count + int(np.clip(state.interval_count // 8, 1, 512))
        state.linear.solve(state.transfer_weight.value)
        state.last_step.solve()

        lengths, rewards = state.linear.reservoir.rows[:, :2].T
        offset = float(np.median(rewards / lengths)) if network.is_generic else 0.0
        deviations = (rewards - offset * lengths) / np.sqrt(lengths)
        state.target_limit = RESIDUAL_LIMIT * compute_robust_scale(deviations)
        # The spread of step rewards lies between the deviation over √length, if they are independent, and over length.
        scale = float(
            np.sqrt(np.mean(deviations.clip(-state.target_limit, state.target_limit) ** 2 / np.sqrt(lengths)))
        )
        if scale > 1e-6 * abs(offset):
            for layer in network.output_layers() if state.network_scale > 0 else []:
                for parameter in layer.parameters():  # H's function stays as it is
                    parameter.data *= min(state.network_scale / scale, 10)
            state.network_offset, state.network_scale = offset, scale

    def train_network(self, batch: IntervalBatch, rate_factor: float = 1.0) -> None:
        """Take one gradient step of H, at ``rate_factor`` times its learning rate."""
        state, model, lengths = self.optimizer_state, self.history_model, batch.lengths
        if not self.can_train:
            return
        if self.overlap > 0:
            self._update_transfer_weight(batch)
        step_counts = lengths + state.transfer_weight.value * (batch.context_lengths - batch.count_tail(self.overlap))
        limits = state.target_limit * np.sqrt(lengths)
        targets = (batch.rewards - state.network_offset * step_counts).clip(-limits, limits) / state.network_scale
        try:
            model.train()
            _, sums, transfers = self._history_term.compute_terms(batch)
        finally:
            model.eval()
        targets_per_step, inverse_lengths = to_tensor(np.array([targets / lengths, 1 / lengths]), self.device)
        predictions = sums + state.transfer_weight.value * transfers if self.overlap else sums
        loss = th.nn.functional.mse_loss(predictions * inverse_lengths, targets_per_step)
        if loss.requires_grad:  # the user has not frozen H
            for group in model.optimizer.param_groups:
                group["lr"] = self.learning_rate * rate_factor
            model.optimizer.zero_grad()
            loss.backward()
            model.optimizer.step()
            state.network_step_count += 1
        error, variance = loss.item(), float(np.var(targets / lengths))
        self.metrics["history_loss"] = error * state.network_scale**2
        if variance > 0:
            self.metrics["history_explained_variance"] = 1 - error / variance

    def _update_transfer_weight(self, batch: IntervalBatch) -> None:
        state = self.optimizer_state
        predict = self.predict_network if state.network_weight.value > 0.5 else self.predict_linear
        _, sums, transfers = predict(batch)
        explained = state.transfer_weight.value * transfers
        residuals = state.linear.clip_residuals(batch.rewards - sums - explained, batch.lengths)
        state.transfer_weight.update(transfers, explained + residuals)
