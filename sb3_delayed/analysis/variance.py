"""The variance of the policy gradient under an HC critic and under Q-RNN (Figure 1 and appendix D.4)."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch as th
from matplotlib.axes import Axes
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_delayed.algorithms.hc import HCSAC
from sb3_delayed.algorithms.interval_algorithm import IntervalAlgorithm
from sb3_delayed.baselines.trajectory import TrajectorySAC
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners import Learner
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations
from sb3_delayed.validation import check_integer


def compute_gradient_statistics(
    actor: Any, obs: PyTorchObs, critic: Callable[[th.Tensor], th.Tensor]
) -> tuple[float, float]:
    """
    Describe the policy gradient of a batch's transitions, on the layer that outputs the action.

    :param critic: maps the batch's actions to its values
    :return: unbiased estimates of its variance, summed over that layer, and of the squared norm of its mean
    """
    layer = [module for module in actor.mu.modules() if isinstance(module, nn.Linear)][-1]
    recorded: list[th.Tensor] = []
    with layer.register_forward_hook(lambda _, inputs, output: recorded.extend([inputs[0], output])):
        actions = actor._predict(obs, deterministic=True)
    # One transition's gradient is the outer product of the gradient at the layer's output with its input.
    output_gradients = th.autograd.grad(critic(actions).sum(), recorded[1])[0].cpu().double()
    inputs = nn.functional.pad(recorded[0].detach(), (0, 1), value=1.0).cpu().double()
    count, squares = len(inputs), float(output_gradients.square().sum(1) @ inputs.square().sum(1))
    squared_mean = float((output_gradients.T @ inputs).square().sum()) / count**2
    variance = (squares - count * squared_mean) / (count - 1)
    return variance, squared_mean - variance / count


def _evaluate_policy(
    model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int
) -> Metrics:
    """Update one critic, as DDPG does, toward the value of ``model.evaluated_actor``."""
    with th.no_grad():
        next_actions = model.evaluated_actor._predict(batch.next_observations, deterministic=True)
        targets = history.compute_targets(
            batch, operations.compute_next_values(model.critic_target, batch, next_actions)
        )
    loss = operations.fit_critics(model.critic, batch, targets, 1 / 2, history)
    operations.update_targets([(model.critic, model.critic_target), *history.target_pairs], model.tau)
    return {"critic_loss": loss}


class _Evaluator(IntervalAlgorithm):
    """Trains its critic on another model's actor and buffer. It never trains an actor."""

    evaluated_actor: nn.Module
    critic: Any

    def _get_learner(self) -> Learner:
        return Learner(_evaluate_policy, lambda model: [model.critic.optimizer])


class _HCEvaluator(_Evaluator, HCSAC):
    pass


class _RecurrentEvaluator(_Evaluator, TrajectorySAC):
    pass


class GradientVarianceCallback(BaseCallback):
    """
    Trains an HC-Singleton critic and a Q-RNN critic beside a model, and measures the policy gradient under each.

    Neither critic affects the policy. Each takes one update for each of the model's.

    :param every: updates between measurements
    :param rnn_kwargs: Q-RNN's ``history_kwargs``
    """

    def __init__(self, every: int = 1000, rnn_kwargs: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.every = check_integer("every", every, 1)
        self.rnn_kwargs = rnn_kwargs
        #: each critic's measurements so far
        self.variances: dict[str, list[float]] = {"HC-Singleton": [], "Q-RNN": []}
        #: the squared norm of the mean gradient at the same times: a critic that is flat has a low variance too
        self.squared_norms: dict[str, list[float]] = {name: [] for name in self.variances}
        self._evaluators: list[_Evaluator] = []

    def _on_training_start(self) -> None:
        model: Any = self.model
        if not (isinstance(model, IntervalAlgorithm) and hasattr(model, "critic")):
            raise ValueError(f"{type(model).__name__} keeps no histories: use this callback with HCSAC or HCTD3.")
        if not self._evaluators:
            shared = {name: getattr(model, name) for name in ("learning_rate", "gamma", "tau", "overlap", "device")}
            policy_kwargs = {
                "net_arch": model.policy.net_arch,
                "features_extractor_class": model.policy.features_extractor_class,
                "features_extractor_kwargs": model.policy.features_extractor_kwargs,
                "n_critics": 1,
            }
            policy = "MultiInputPolicy" if model.observation_space.shape is None else "MlpPolicy"
            shared |= {"policy": policy, "env": model.get_env(), "buffer_size": 1, "policy_kwargs": policy_kwargs}
            self._evaluators = [
                _HCEvaluator(objective="paper", **shared),
                _RecurrentEvaluator(history_kwargs=self.rnn_kwargs, **shared),
            ]
        for evaluator in self._evaluators:
            evaluator.evaluated_actor, evaluator.replay_buffer = model.actor, model.replay_buffer
            evaluator.set_logger(Logger(None, []))
        self._updates_seen = model._n_updates

    def _on_step(self) -> bool:
        model: Any = self.model
        for _ in range(model._n_updates - self._updates_seen):
            for evaluator in self._evaluators:
                evaluator.train(1, model.batch_size)
            if self._evaluators[0]._n_updates % self.every == 0:
                batch = self._evaluators[0]._sample_histories(model.batch_size)
                for (name, values), evaluator in zip(self.variances.items(), self._evaluators, strict=True):
                    operations = evaluator._select_operations(evaluator._get_learner())
                    critic = partial(operations.compute_values, evaluator.critic, batch, frozen=True)
                    variance, squared_norm = compute_gradient_statistics(model.actor, batch.observations, critic)
                    values.append(variance)
                    self.squared_norms[name].append(squared_norm)
                    self.logger.record(f"gradient_variance/{name}", variance)
        self._updates_seen = model._n_updates
        return True


def plot_gradient_variance(runs: Sequence[Mapping[str, Sequence[float]]], ax: Axes | None = None) -> Axes:
    """
    Plot each critic's variance, averaged over training: a bar for the mean of the runs, and a dot for each run.

    :param runs: the ``variances`` of one ``GradientVarianceCallback`` for each seed
    """
    if not runs or any(len(values) == 0 for run in runs for values in run.values()):
        raise ValueError(
            "There is a run with no measurement, or no run: train for longer, or lower the callback's every=."
        )
    ax = ax or plt.subplots(figsize=(3.6, 3.6), layout="constrained")[1]
    for name in runs[0]:
        means = [np.mean(run[name]) for run in runs]
        ax.bar(name, np.mean(means), width=0.6)
        ax.plot([name] * len(means), means, "k.")
    ax.set(ylabel="policy-gradient variance")
    return ax
