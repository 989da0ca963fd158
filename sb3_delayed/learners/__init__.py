"""
One update for each base algorithm, as a function from a batch to metrics. None reads a logger or a buffer.

Each makes the computation of its algorithm's ``train()``, plus the ``HistoryTerms`` of Eq. 8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.crossq import update_crossq
from sb3_delayed.learners.dqn import update_dqn
from sb3_delayed.learners.operations import Operations
from sb3_delayed.learners.sac import update_sac
from sb3_delayed.learners.td3 import update_td3
from sb3_delayed.learners.tqc import update_tqc


class Learner(NamedTuple):
    """
    A base algorithm's update.

    :param update: takes the model, the batch, the history terms, the operations and the index of the gradient step
    :param get_optimizers: returns what the base algorithm passes to ``_update_learning_rate``
    """

    update: Callable[[Any, TransitionBatch, HistoryTerms, Operations, int], dict[str, th.Tensor]]
    get_optimizers: Callable[[Any], Any]


def _get_actor_critic_optimizers(model: Any) -> list[th.optim.Optimizer]:
    optimizers = [model.actor.optimizer, model.critic.optimizer, getattr(model, "ent_coef_optimizer", None)]
    return [optimizer for optimizer in optimizers if optimizer is not None]


#: by the ``train`` method that each stands in for, so that a subclass with its own ``train`` has none
LEARNERS: dict[Callable[..., None], Learner] = {
    SAC.train: Learner(update_sac, _get_actor_critic_optimizers),
    TD3.train: Learner(update_td3, _get_actor_critic_optimizers),
    TQC.train: Learner(update_tqc, _get_actor_critic_optimizers),
    CrossQ.train: Learner(update_crossq, _get_actor_critic_optimizers),
    DQN.train: Learner(update_dqn, lambda model: model.policy.optimizer),
}
