"""Fitting of a reward model to a fixed set of episodes, with early stopping on held-out intervals."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import Intervals
from sb3_delayed.redistribution.intervals import (
    count_training_intervals,
    gather_training_batch,
    get_stored_intervals,
    observe_intervals,
    split_into_chunks,
)
from sb3_delayed.redistribution.model import MAX_SCORED_COUNT, RewardModel
from sb3_delayed.redistribution.selection import RECENT_COUNT

#: with fewer intervals, the report says that it cannot be trusted
MIN_TRUSTED_COUNT = 30
#: training stops after this many evaluations, or after this many without a new least error
MAX_EVALUATION_COUNT, MAX_STALLED_COUNT = 60, 16
STEPS_PER_EVALUATION = 50


@dataclass(frozen=True)
class FitReport:
    """
    The result of ``RewardRedistributor.fit``.

    :param interval_count: the number of intervals with a known reward
    :param holdout_r2: the R² of the reward model's predictions of held-out interval rewards
    :param last_step_holdout_r2: that of a model of the last transition alone
    :param redistributes: whether rewards are redistributed, as opposed to staying where they arrive
    :param example_rewards: the redistributed rewards of the first episode, which ``plot_credit`` draws
    """

    interval_count: int
    holdout_r2: float
    last_step_holdout_r2: float
    redistributes: bool
    example_rewards: np.ndarray | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [
            f"Fitted to {self.interval_count} intervals.",
            f"Held-out R²: {self.holdout_r2:.2f} from all steps, {self.last_step_holdout_r2:.2f} from the last step.",
            "Rewards are redistributed." if self.redistributes else "Rewards stay where they arrive.",
        ]
        if self.interval_count < MIN_TRUSTED_COUNT:
            lines.append(f"These are too few intervals to trust: collect at least {MIN_TRUSTED_COUNT}.")
        return "\n".join(lines)


def _compute_holdout_loss(model: RewardModel, buffer: IntervalReplayBuffer, holdout: Intervals) -> float:
    total = 0.0
    for chunk in split_into_chunks(holdout, model):
        batch, state = buffer.gather_intervals(chunk, model.overlap)[0], model.optimizer_state
        _, sums, transfers = model.predict_network(batch)
        errors = (batch.rewards - sums - state.transfer_weight.value * transfers) / np.sqrt(batch.lengths)
        total += float(np.sum(np.minimum(np.abs(errors), state.target_limit) ** 2))
    return total


def _train_network(
    model: RewardModel, buffer: IntervalReplayBuffer, training: Intervals, holdout: Intervals, progress_bar: bool
) -> None:
    """Train H, and keep the weights with the least held-out error, which may be the initial ones."""
    best_loss, best_weights = _compute_holdout_loss(model, buffer, holdout), deepcopy(model.history_model.state_dict())
    step_stops, stalled_count = training.lengths.cumsum(), 0
    count = count_training_intervals(model, float(training.lengths.mean()), int(step_stops[-1]))
    evaluations: Any = range(MAX_EVALUATION_COUNT)
    if progress_bar:
        from tqdm.auto import tqdm  # optional, as in SB3

        evaluations = tqdm(evaluations, "Fitting")
    for _ in evaluations:
        for _ in range(STEPS_PER_EVALUATION):
            selected = np.searchsorted(step_stops, model.rng.randint(step_stops[-1], size=count), "right")
            model.train_network(gather_training_batch(model, buffer, training.select(selected)))
        if model.overlap > 0:  # the transfer weight has changed
            model.solve()
        stalled_count += 1
        if (loss := _compute_holdout_loss(model, buffer, holdout)) < best_loss:
            best_loss, best_weights, stalled_count = loss, deepcopy(model.history_model.state_dict()), 0
        if stalled_count == MAX_STALLED_COUNT or model.is_linear:
            break
    model.history_model.load_state_dict(best_weights)


def fit_model(model: RewardModel, buffer: IntervalReplayBuffer, progress_bar: bool) -> FitReport:
    """Fit ``model`` to the intervals in ``buffer``. A fifth of them, up to 64, is held out until H is trained."""
    intervals = get_stored_intervals(buffer, slice(None))
    intervals = intervals.select(buffer.has_target(intervals, model.overlap))
    count = len(intervals.first)
    if count == 0:
        raise ValueError("No interval in episodes has a reward: set interval_ends on the steps where rewards arrive.")
    order, holdout_count = model.rng.permutation(count), min(count // 5, RECENT_COUNT)
    holdout, training = intervals.select(order[:holdout_count]), intervals.select(order[holdout_count:])

    model.reset()  # an earlier fit may have seen the held-out intervals
    observe_intervals(model, buffer, training)
    model.solve()
    selector = model.optimizer_state.selector
    if holdout_count > 0:
        with th.enable_grad():
            _train_network(model, buffer, training, holdout, progress_bar)
        selector.clear_scores()  # they are those of the linear term alone
        for chunk in split_into_chunks(holdout, model):
            model.update_network_weight(buffer.gather_intervals(chunk, model.overlap)[0])
        for start in range(0, holdout_count, MAX_SCORED_COUNT):
            observe_intervals(model, buffer, holdout.select(slice(start, start + MAX_SCORED_COUNT)))
        model.solve()
    return FitReport(count, *selector.compute_scores(), model.redistributes)
