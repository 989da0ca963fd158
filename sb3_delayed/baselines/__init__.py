"""The methods that the paper compares HC with, and RRD."""

from sb3_delayed.baselines.ircr import IRCR
from sb3_delayed.baselines.lirpg import LIRPG
from sb3_delayed.baselines.rrd import RRD
from sb3_delayed.baselines.rudder import RUDDER
from sb3_delayed.baselines.trajectory import TrajectorySAC, TrajectoryTD3

__all__ = ["IRCR", "LIRPG", "RRD", "RUDDER", "TrajectorySAC", "TrajectoryTD3"]
