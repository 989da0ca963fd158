"""The choice between redistributing rewards and leaving them where they arrive, by prediction of unseen intervals."""

import numpy as np

from sb3_delayed.redistribution.end_timing import EndTiming
from sb3_delayed.redistribution.last_step import CANDIDATE_COUNT
from sb3_delayed.redistribution.regression import compute_robust_scale
from sb3_delayed.redistribution.state import Statistics

#: how many recent intervals set the scale of errors, and are scored for the log
RECENT_COUNT = 64
#: an error counts up to this many times that scale, so that an outlier is no evidence
ERROR_LIMIT = 3.0
#: the sequential test for starting to redistribute, and the stricter one for stopping
START_THRESHOLD, START_DRIFT, MIN_EVIDENCE = 3.0, 0.02, -20.0
STOP_THRESHOLD, STOP_DRIFT = 8.0, 0.1
#: a held-out R² of the last-step model above this cancels the presumption that terminations are random
MAX_RANDOM_R2 = 0.25


def compute_r2(rewards: np.ndarray, predictions: np.ndarray) -> float:
    """Return 1 − the mean squared error over the variance of ``rewards``; NaN if that variance is 0."""
    variance = float(np.var(rewards)) if len(rewards) > 1 else 0.0
    return 1 - float(np.mean((rewards - predictions) ** 2)) / variance if variance > 0 else np.nan


class ModelSelector(Statistics):
    """
    Compares the additive model with the last-step model on each interval, before either has seen it.

    Rewards stay where they arrive until the additive model has predicted better for a while, because a goal reward
    that leaks to earlier steps rewards longer episodes. Where the agent has no control over when intervals end, that
    cannot happen, so rewards are redistributed without that evidence.
    """

    def __init__(self, variable_count: int) -> None:
        self.prefers_additive, self.evidence = False, 0.0
        self.end_timing = EndTiming(variable_count)
        self.recent = np.zeros((0, 3))  # the reward, and the two models' predictions
        # The first axis of these arrays is the termination flag. The last candidate is the mean of the recent rewards.
        self.counts, self.mean_losses, self.candidate_losses = (
            np.zeros(2),
            np.zeros(2),
            np.zeros((2, CANDIDATE_COUNT + 1)),
        )

    @property
    def redistributes(self) -> bool:
        """Whether rewards are to be redistributed."""
        return self.prefers_additive or self.end_timing.follows_clock or self.end_timing.is_random

    def clear_scores(self) -> None:
        """Forget the recent predictions, and any evidence against the additive model, after it has been retrained."""
        self.recent, self.evidence = self.recent[:0], 0.0 if self.prefers_additive else max(self.evidence, 0.0)

    def compute_scores(self) -> tuple[float, float]:
        """Return the held-out R² of the additive model and of the last-step model, on the recent intervals."""
        rewards, additive, last_step = self.recent.T
        return compute_r2(rewards, additive), compute_r2(rewards, last_step)

    def update(self, reward: float, terminated: bool, additive: float, candidates: np.ndarray) -> None:
        """
        Score one interval.

        :param additive: the additive model's prediction of ``reward``
        :param candidates: the last-step model's predictions, of which the one with the least recent loss counts
        """
        flag, earlier_rewards = int(terminated), self.recent[:, 0]
        best, rival = self.candidate_losses[flag, :-1].argmin(), self.candidate_losses[flag].argmin()
        self.recent = np.vstack([self.recent[1 - RECENT_COUNT :], [reward, additive, candidates[best]]])
        scale = compute_robust_scale(self.recent[:, 0])
        if scale == 0 or len(earlier_rewards) == 0:
            return
        mean = earlier_rewards.clip(-ERROR_LIMIT * scale, ERROR_LIMIT * scale).mean()
        predictions = np.array([additive, np.median(earlier_rewards), *candidates, mean])
        losses = np.minimum(np.abs(predictions - reward) / scale, ERROR_LIMIT) ** 2
        additive_loss, median_loss, last_step_loss = losses[0], losses[1], losses[2 + best]
        self.counts[flag] += 1
        self.candidate_losses[flag] += 0.02 * (losses[2:] - self.candidate_losses[flag])
        rate = max(0.05, 1 / self.counts[flag])
        self.mean_losses[flag] += rate * (additive_loss + last_step_loss - self.mean_losses[flag])
        normalizer = self.mean_losses[flag] + 0.05**2

        # The challenger must also beat a constant: a reward that hardly varies is evidence for neither model.
        if self.prefers_additive:
            score = np.clip((min(additive_loss, median_loss) - last_step_loss) / normalizer, -1, 1)
            self.evidence = max(self.evidence + float(score) - STOP_DRIFT, 0.0)
        else:
            score = np.clip((losses[2 + rival] - additive_loss) / normalizer, -1, 1)
            self.evidence = max(self.evidence + float(score) - START_DRIFT, MIN_EVIDENCE)
        if self.end_timing.is_random and self.compute_scores()[1] > MAX_RANDOM_R2:
            self.end_timing.may_be_random = False
        if self.evidence > (STOP_THRESHOLD if self.prefers_additive else START_THRESHOLD):
            self.prefers_additive, self.evidence = not self.prefers_additive, 0.0
