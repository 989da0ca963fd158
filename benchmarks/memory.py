"""Memory use of the replay buffer: relative to SB3's, at each interval length, and over a long run."""

import tracemalloc
from collections.abc import Iterator

import psutil
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.operations import make_add_function, make_filled_buffer
from sb3_delayed import IntervalReplayBuffer


def _measure_bytes_per_step(cls: type[ReplayBuffer], interval: int) -> float:
    tracemalloc.start()
    buffer = make_filled_buffer(cls, 200_000, interval)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / (buffer.buffer_size * buffer.n_envs)


def measure_memory() -> Iterator[str]:
    """Yield a line for each measurement."""
    baseline_size = _measure_bytes_per_step(ReplayBuffer, 20)
    for interval in (1, 20, 1000):
        size = _measure_bytes_per_step(IntervalReplayBuffer, interval)
        yield f"Interval {interval}: {size:.1f} bytes a step, {size / baseline_size:.3f} of SB3's {baseline_size:.1f}."

    buffer = make_filled_buffer(IntervalReplayBuffer, 10**6)
    add, sizes = make_add_function(buffer), []
    for _ in range(10):
        for row in range(buffer.buffer_size):
            add()
            if row % 10 == 0:
                buffer.sample_intervals(128)
        sizes.append(psutil.Process().memory_info().rss)
    yield f"10M steps through a full buffer of 1M: the process ends at {sizes[-1] / sizes[0]:.4f} of its size at 1M."
