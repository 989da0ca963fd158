"""Search spaces for ``-optimize``: the base algorithm's, plus the method's options."""

from collections.abc import Callable
from functools import partial
from typing import Any

from optuna import Trial
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_delayed.algorithms.off_policy import OBJECTIVES
from sb3_delayed.networks.history import HISTORIES

Options = dict[str, Any]


def _sample_history(trial: Trial) -> Options:
    return {"history": trial.suggest_categorical("history", list(HISTORIES))}


def _sample_hc_options(trial: Trial) -> Options:
    options = _sample_history(trial) | {"objective": trial.suggest_categorical("objective", OBJECTIVES)}
    if options["objective"] == "paper":  # under "spread", reg_coef has no effect
        options["reg_coef"] = trial.suggest_float("reg_coef", 0.01, 10, log=True)
    return options


def _sample_learning_rate(name: str, trial: Trial) -> Options:
    return {name: trial.suggest_float(name, 1e-5, 1e-2, log=True)}


SEARCH_SPACES: dict[str, tuple[str, Callable[[Trial], Options]]] = {
    "hcsac": ("sac", _sample_hc_options),
    "hctd3": ("td3", _sample_hc_options),
    "hctqc": ("tqc", _sample_hc_options),
    "hccrossq": ("sac", _sample_hc_options),  # RL Zoo has no space for CrossQ
    "hcdqn": ("dqn", _sample_hc_options),
    "hcppo": ("ppo", _sample_history),
    "trajsac": ("sac", _sample_history),
    "trajtd3": ("td3", _sample_history),
    "ircr": ("sac", lambda trial: {"rescale": trial.suggest_categorical("rescale", [True, False])}),
    "rrd": ("sac", lambda trial: {"unbiased": trial.suggest_categorical("unbiased", [False, True])}),
    "rudder": ("ppo", partial(_sample_learning_rate, "predictor_learning_rate")),
    "lirpg": ("ppo", partial(_sample_learning_rate, "reward_learning_rate")),
}


def _adapt_options(name: str, options: Options) -> Options:
    if name == "hccrossq":
        options.pop("tau")
    if "history" in options:
        options["history_kwargs"] = None  # those in the YAML file are for the history that it names
    return options


def _sample_options(name: str, trial: Trial, *args: Any) -> Options:
    base_algorithm, sample_method_options = SEARCH_SPACES[name]
    return _adapt_options(name, HYPERPARAMS_SAMPLER[base_algorithm](trial, *args) | sample_method_options(trial))


def _convert_options(name: str, trial_params: Options) -> Options:
    return _adapt_options(name, HYPERPARAMS_CONVERTER[SEARCH_SPACES[name][0]](trial_params))


def add_search_spaces() -> None:
    """Register a sampler for each algorithm, and a converter from stored trial parameters to its options."""
    for name in SEARCH_SPACES:
        HYPERPARAMS_SAMPLER[name] = partial(_sample_options, name)
        HYPERPARAMS_CONVERTER[name] = partial(_convert_options, name)
