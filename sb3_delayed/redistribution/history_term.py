"""The history network's term of the reward model."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_delayed.data.batches import IntervalBatch, map_observations, to_column, to_tensor
from sb3_delayed.data.layout import pad_sequences, scan_blocks
from sb3_delayed.data.sampling import enumerate_offsets
from sb3_delayed.networks.history_model import HistoryModel
from sb3_delayed.networks.moments import RunningMoments
from sb3_delayed.redistribution.state import Statistics

#: the most rows in one pass of the features extractor, which bounds its memory on a long interval of images
MAX_ENCODED_ROWS = 4096


class ObservationStandardizer(Statistics):
    """Standardizes the Box observations that are not images. It is the identity until it is enabled."""

    def __init__(self, space: spaces.Space) -> None:
        parts: dict[Any, Any] = dict(space.items()) if isinstance(space, spaces.Dict) else {...: space}
        self._keys = [key for key, part in parts.items() if isinstance(part, spaces.Box) and not is_image_space(part)]
        self._sizes = [spaces.flatdim(parts[key]) for key in self._keys]
        self.moments = RunningMoments(sum(self._sizes)).double()
        #: for each value: the limit of its standardized magnitude, or 0 where it passes unchanged
        self.limits = np.zeros(sum(self._sizes))
        self.is_frozen = False

    def get_columns(self) -> dict[Any, slice]:
        """Return the part of ``moments`` and ``limits`` for each key; the key of a space that is no Dict is ``...``."""
        stops = np.cumsum(self._sizes, dtype=int).tolist()
        return {key: slice(stop - size, stop) for key, size, stop in zip(self._keys, self._sizes, stops, strict=True)}

    def enable(self, keys: Any = None) -> None:
        """Standardize the given keys of a Dict, or by default every value."""
        for key, columns in self.get_columns().items():
            if keys is None or key in keys:
                self.limits[columns] = 10.0

    def update(self, observations: Any) -> None:
        """Include a batch of observations in the moments."""
        if self.limits.any() and not self.is_frozen:
            blocks = [observations[key].reshape(len(observations[key]), -1) for key in self._keys]
            self.moments.update(th.from_numpy(np.concatenate(blocks, axis=1, dtype=np.float64)))

    def __call__(self, observations: Any) -> Any:
        """Return standardized observations."""
        if not self.limits.any():
            return observations
        result = dict(observations) if isinstance(observations, dict) else {...: observations}
        mean, inverse_std = self.moments.mean.numpy(), 1 / self.moments.std.numpy()
        for key, columns in self.get_columns().items():
            if (limit := self.limits[columns.start]) > 0:
                values = result[key].reshape(len(result[key]), -1)
                values = ((values - mean[columns]) * inverse_std[columns]).astype(np.float32)
                result[key] = values.clip(-limit, limit, out=values).reshape(result[key].shape)
        return result if isinstance(observations, dict) else result[...]


class HistoryTerm:
    """
    Evaluates H on a batch of intervals.

    :param model: H
    :param standardizer: what to pass observations through
    :param overlap: how many steps before its interval a history includes
    """

    def __init__(self, model: HistoryModel, standardizer: ObservationStandardizer, overlap: int, device: th.device):
        self.model, self.standardizer, self.overlap, self.device = model, standardizer, overlap, device

    def _encode_rows(self, batch: IntervalBatch, rows: slice) -> th.Tensor:
        observations = self.standardizer(map_observations(lambda array: array[rows], batch.observations))
        observations = map_observations(lambda array: to_tensor(array, self.device), observations)
        return self.model.encoder(observations, to_tensor(batch.actions[rows], self.device))

    def _evaluate_sequences(
        self, steps: th.Tensor, first: np.ndarray, lengths: np.ndarray, context_lengths: np.ndarray
    ) -> tuple[th.Tensor, np.ndarray]:
        """Return H of every prefix, and for each sequence the index of H of its context alone."""
        indices, mask, shapes, starts = pad_sequences(first, lengths, context_lengths, self.overlap, 1)
        rows = steps.index_select(0, to_tensor(indices.clip(0, len(steps) - 1), self.device))
        mask_column = None if mask is None else to_column(mask, self.device)
        return scan_blocks(self.model.evaluate_prefixes, rows, mask_column, shapes)[:, 0], starts + self.overlap

    def compute_terms(self, batch: IntervalBatch) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Return what each step adds to H, and each interval's sum and transfer; see ``IntervalBatch.sum_rows``."""
        starts = range(0, len(batch.actions), MAX_ENCODED_ROWS)
        blocks = [self._encode_rows(batch, slice(start, start + MAX_ENCODED_ROWS)) for start in starts]
        steps = blocks[0] if len(blocks) == 1 else th.cat(blocks)
        if self.model.network.stepwise:
            terms = self.model.evaluate_prefixes(steps[:, None])[:, 0]
            return terms[batch.step_rows] if self.overlap else terms, *batch.sum_rows(terms, self.overlap)

        lengths, has_context = batch.lengths, self.overlap > 0
        values, origins = self._evaluate_sequences(steps, batch.stops - lengths, lengths, batch.context_lengths)
        offsets = enumerate_offsets(lengths)
        previous = origins.repeat(lengths) + offsets
        terms = values[previous + 1] - values[previous * (offsets + has_context > 0)]
        context_values = values[origins * has_context]
        sums = values[origins + lengths] - context_values
        if not has_context:
            return terms, sums, context_values
        tail_lengths = batch.count_tail(self.overlap)
        values, origins = self._evaluate_sequences(steps, batch.stops, lengths * 0, tail_lengths)
        # H of padding alone is no step's credit, so an episode's first context and last tail count as 0.
        has_steps = to_tensor(np.float32([batch.context_lengths > 0, tail_lengths > 0]), self.device)
        return terms, sums, context_values * has_steps[0] - values[origins] * has_steps[1]
