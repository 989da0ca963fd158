"""Stable-Baselines3 algorithms for tasks whose reward arrives only every so often, or at the end."""

from sb3_delayed.algorithms.hc import HCDQN, HCPPO, HCSAC, HCTD3, HCTQC, HCCrossQ, HCMaskablePPO
from sb3_delayed.algorithms.off_policy import OffPolicyRedistributionMixin
from sb3_delayed.algorithms.on_policy import OnPolicyRedistributionMixin
from sb3_delayed.data.buffers import DictIntervalReplayBuffer, IntervalReplayBuffer
from sb3_delayed.data.episode import Episode
from sb3_delayed.data.frames import extract_episodes
from sb3_delayed.envs.checker import check_intervals
from sb3_delayed.envs.registration import register_envs
from sb3_delayed.envs.wrappers import DelayedReward, IntervalPhase, LateReward, MarkIntervals
from sb3_delayed.networks.history import HistoryNetwork
from sb3_delayed.redistribution.redistributor import RewardRedistributor
from sb3_delayed.version import __version__

register_envs()

__all__ = [
    "HCDQN",
    "HCPPO",
    "HCSAC",
    "HCTD3",
    "HCTQC",
    "DelayedReward",
    "DictIntervalReplayBuffer",
    "Episode",
    "HCCrossQ",
    "HCMaskablePPO",
    "HistoryNetwork",
    "IntervalPhase",
    "IntervalReplayBuffer",
    "LateReward",
    "MarkIntervals",
    "OffPolicyRedistributionMixin",
    "OnPolicyRedistributionMixin",
    "RewardRedistributor",
    "__version__",
    "check_intervals",
    "extract_episodes",
]
