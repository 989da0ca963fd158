"""Tracking of whether each collected step follows the previous one."""

from operator import itemgetter
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import COLLECTED
from sb3_delayed.data.monitoring import ResetDetector, RolloutObserver

#: maps the local variables of SB3's ``collect_rollouts`` to its arguments of ``_store_transition``
get_store_arguments = itemgetter("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")


class StreamTracker:
    """
    Marks the breaks in the stream of steps from one environment to one buffer. It never calls the environment.

    :param env: the training environment
    :param buffer: the buffer that its steps go to
    """

    def __init__(self, env: VecEnv, buffer: IntervalReplayBuffer) -> None:
        self.buffer, self.detector, self._normalizer = buffer, ResetDetector(env), unwrap_vec_normalize(env)
        buffer.index.collector = self._token = object()
        buffer.index.forget_marks(COLLECTED)
        buffer.tag_ledger.forget_environments(COLLECTED)
        #: the arguments of ``_store_transition`` for the latest step, until it is stored
        self.unstored_step: tuple[Any, ...] | None = None
        #: the observer of the rollout in progress, if there is one
        self.observer: RolloutObserver | None = None
        self._breaks_after_store = False
        self.break_trajectory(unseen_start=True)

    def is_tracking(self, env: VecEnv, buffer: IntervalReplayBuffer) -> bool:
        """Return whether the last step that was collected into ``buffer`` came from ``env``, through this tracker."""
        return self.detector.env is env and buffer.index.collector is self._token

    def break_trajectory(self, unseen_start: bool) -> None:
        """Start a trajectory at the next step. ``unseen_start`` says that it may be in the middle of an interval."""
        self.buffer.truncate_last_trajectory()
        self.buffer.index.break_stream(COLLECTED, unseen_start=unseen_start)
        self.detector.record_state()

    def check_outside_use(self) -> None:
        """Call this before a reset, which would hide that someone else has used the environment and received tags."""
        if self.buffer.tag_ledger.is_in_use and self.detector.was_reset_externally():
            self._handle_reset(has_unstored_step=False)

    def observe(self, callback: BaseCallback) -> Any:
        """Return the callback to pass to SB3's ``collect_rollouts``."""
        self.observer = RolloutObserver(callback, self.detector, self._record_step, self._handle_reset)
        return self.observer

    def expects_step(self) -> bool:
        """Return whether a transition that is stored now is the environment's step, and not one that a user made."""
        return self.observer is None or self.observer.awaits_store

    def _record_step(self, variables: dict[str, Any]) -> None:
        self.unstored_step = get_store_arguments(variables)
        if self._normalizer is not None:
            self._originals = self._normalizer.old_obs, self._normalizer.old_reward

    def _handle_reset(self, has_unstored_step: bool) -> None:
        self.buffer.tag_ledger.may_have_lost_tags = True  # those of the steps that someone else took
        if not has_unstored_step:
            self.break_trajectory(unseen_start=True)
            return
        self._breaks_after_store = True
        if self._normalizer is not None:  # SB3 reads the step's raw values there, and an evaluation overwrote them
            self._normalizer.old_obs, self._normalizer.old_reward = self._originals

    def record_store(self, buffer: Any) -> None:
        """Record that the latest step is in ``buffer``. If that is another buffer, the tracked one has a gap."""
        self.unstored_step = None
        if self.observer is not None:
            self.observer.awaits_store = False
        if self._breaks_after_store or buffer is not self.buffer:
            self._breaks_after_store = False
            self.break_trajectory(unseen_start=True)
