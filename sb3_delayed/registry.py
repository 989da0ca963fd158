"""The registry of algorithms by RL Zoo name, and the paths of their hyperparameter files."""

from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_delayed.algorithms.hc import HCDQN, HCPPO, HCSAC, HCTD3, HCTQC, HCCrossQ
from sb3_delayed.baselines import IRCR, LIRPG, RRD, RUDDER, TrajectorySAC, TrajectoryTD3

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "hcsac": HCSAC,
    "hctd3": HCTD3,
    "hctqc": HCTQC,
    "hccrossq": HCCrossQ,
    "hcdqn": HCDQN,
    "hcppo": HCPPO,
    "trajsac": TrajectorySAC,
    "trajtd3": TrajectoryTD3,
    "ircr": IRCR,
    "rrd": RRD,
    "rudder": RUDDER,
    "lirpg": LIRPG,
}


def get_hyperparams_path(name: str) -> Path:
    """
    Return the path of a hyperparameter file, in the installed package or at the root of a checkout.

    :param name: the file's stem, usually an algorithm's RL Zoo name
    """
    package = Path(__file__).parent
    installed = package / "hyperparams"
    return (installed if installed.is_dir() else package.parent / "hyperparams") / f"{name}.yml"
