"""Point Reach, the paper's toy task (appendix D.3)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIZE, N_STRIPS = 100, 10
TARGET_LOW, TARGET_HIGH = np.array([90, 45]), np.array([100, 55])


def observe(position: np.ndarray) -> np.ndarray:
    """
    Convert a position to an observation, by scaling its coordinates to [-1, 1].

    :param position: coordinates from 0 to ``SIZE``, on the last axis
    """
    return (2 * position / SIZE - 1).astype(np.float32)


class PointReach(gym.Env):
    """
    Move a point from the bottom left of a 100 × 100 square to a 10 × 10 target at the middle of its right edge.

    The action is the velocity, at most 1 along each axis. The per-step reward is the index of the vertical strip that
    the step ends in (0 to 9) minus 10, plus 10 at the target. ``PointReach-v0`` returns the maximum per-step reward of
    every 20 steps, and 0 in between.

    :param render_mode: None or ``"rgb_array"``
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.render_mode = render_mode
        self._positions = [np.zeros(2)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._positions = [np.zeros(2)]
        return observe(self._positions[-1]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        position = (self._positions[-1] + np.clip(action, -1, 1)).clip(0, SIZE)
        self._positions.append(position)
        reached = bool(np.all((position >= TARGET_LOW) & (position <= TARGET_HIGH)))
        strip_index = min(int(position[0] * N_STRIPS / SIZE), N_STRIPS - 1)
        return observe(position), float(strip_index - 10 + 10 * reached), reached, False, {"is_success": reached}

    def render(self) -> Any:
        """Return a 400 × 400 RGB image, with the strips in shades of blue, the target in green and the path in red."""
        shade = np.arange(SIZE) * N_STRIPS // SIZE / (N_STRIPS - 1)
        pixels = np.tile(np.array([240, 246, 255]) - shade[:, None, None] * [150, 100, 30], (1, SIZE, 1))  # [x, y]
        pixels[TARGET_LOW[0] : TARGET_HIGH[0], TARGET_LOW[1] : TARGET_HIGH[1]] = 40, 170, 70
        x, y = np.minimum(self._positions, SIZE - 1).astype(int).T
        pixels[x, y] = 220, 60, 50
        pixels[max(x[-1] - 1, 0) : x[-1] + 2, max(y[-1] - 1, 0) : y[-1] + 2] = 0
        return np.rot90(pixels).astype(np.uint8).repeat(4, axis=0).repeat(4, axis=1)
