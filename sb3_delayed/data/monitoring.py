"""Passive observation of rollouts: each step's results, and use of the environment from outside the algorithm."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper


def insert_final_observations(
    obs: Any, dones: Any, infos: Sequence[dict[str, Any]], transform: Callable[[Any], Any] | None = None
) -> Any:
    """
    Return a copy of a vector environment's observations, with terminal observations in place of resets.

    :param transform: applied to each terminal observation
    """
    result = deepcopy(obs)
    for env, info in enumerate(infos):
        if dones[env] and (final := info.get("terminal_observation")) is not None:
            final = final if transform is None else transform(final)
            for key in result if isinstance(result, dict) else [...]:
                result[key][env] = final[key] if isinstance(final, dict) else final
    return result


class ResetDetector:
    """
    Detects that an environment was reset or stepped from outside, as by an evaluation on the training environment.

    It only reads attributes: the vector environment's ``reset_infos``, which every reset replaces, and the step
    counters of ``Monitor`` and ``TimeLimit`` wrappers in this process.

    :param env: the training environment
    """

    def __init__(self, env: VecEnv) -> None:
        self.env = self._innermost = env
        while isinstance(self._innermost, VecEnvWrapper):
            self._innermost = self._innermost.venv
        self._counters: list[Monitor | TimeLimit] = []
        for layer in self._innermost.envs if isinstance(self._innermost, DummyVecEnv) else []:
            while isinstance(layer, Wrapper):
                if isinstance(layer, (Monitor, TimeLimit)):
                    self._counters.append(layer)
                layer = layer.env
        self.record_state()

    def _read_state(self) -> tuple[Any, list[Any]]:
        counts = [
            (layer.total_steps, len(layer.rewards)) if isinstance(layer, Monitor) else layer._elapsed_steps
            for layer in self._counters
        ]
        # An adapter's __getattr__ or property may raise any exception, or send a request to another process.
        reset_infos = getattr(self._innermost, "__dict__", {}).get("reset_infos")
        return reset_infos[0] if type(reset_infos) in (list, tuple) and reset_infos else None, counts

    def record_state(self) -> None:
        """Accept the environment's present state as the algorithm's own doing."""
        self._state = self._read_state()

    def was_reset_externally(self) -> bool:
        """Return whether the environment was used since the last ``record_state``, and record the new state."""
        (old_reset_info, old_counts), self._state = self._state, self._read_state()
        return self._state[0] is not old_reset_info or self._state[1] != old_counts


class RolloutObserver:
    """
    A proxy of the callback in SB3's ``collect_rollouts``. It sees each step before the user's callbacks do.

    :param callback: the callback to forward to
    :param detector: the detector of the environment that is stepped
    :param record_step: called with the local variables of ``collect_rollouts`` after each step
    :param handle_reset: called after an external reset, with whether the latest step has yet to be stored
    """

    def __init__(
        self,
        callback: BaseCallback,
        detector: ResetDetector,
        record_step: Callable[[dict[str, Any]], None],
        handle_reset: Callable[[bool], None],
    ) -> None:
        self.callback, self.detector = callback, detector
        self._record_step, self._handle_reset = record_step, handle_reset
        #: whether the callbacks have returned from a step that has yet to be stored; whoever stores it clears this
        self.awaits_store = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "callback"), name)

    def on_rollout_start(self) -> None:
        self.callback.on_rollout_start()
        if self.detector.was_reset_externally():
            self._handle_reset(False)

    def update_locals(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self.callback.update_locals(variables | {"callback": self.callback})

    def on_step(self) -> bool:
        self.awaits_store = False
        self.detector.record_state()
        self._record_step(self._variables)
        continue_training = self.callback.on_step()
        if self.detector.was_reset_externally():
            self._handle_reset(True)
        self.awaits_store = True
        return continue_training
