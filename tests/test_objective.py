"""Losses and gradients, against Eq. 8, 9, 11 and 12, calculated one transition at a time."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.testing import assert_close

from sb3_delayed import HCSAC, HCTD3
from sb3_delayed.baselines import TrajectorySAC, TrajectoryTD3
from sb3_delayed.hc.regularizer import compute_explained_variance, compute_regularizer
from sb3_delayed.learners.accelerated_operations import AcceleratedOperations
from sb3_delayed.learners.operations import Operations
from tests.envs import ScriptedEnv, make_small_model
from tests.histories import ENT_COEF, EVENTS, GAMMA, HISTORIES, REG_COEF, RunningMax, encode_steps, evaluate_history
from tests.reference import BufferPair, get_full_batch


class SingleUpdate:
    """A model that takes one update of rate 0 on every stored transition, and the same transitions as lists."""

    def __init__(self, cls, overlap, n_steps, operations_class=None, **options):
        pair = BufferPair(row_count=20, n_envs=2)
        for events in EVENTS:
            pair.add(events)
        self.entries = pair.expected.get_transitions(overlap, n_steps, GAMMA)
        buffer = pair.actual
        for array in (buffer.observations, buffer.next_observations, buffer.actions):
            array[:] = np.sin(array)

        self.is_sac = "SAC" in cls.__name__
        options |= {"ent_coef": ENT_COEF} if self.is_sac else {"target_policy_noise": 0, "policy_delay": 1}
        env = make_vec_env(lambda: ScriptedEnv([0]), 2)
        self.model = model = make_small_model(cls, env, gamma=GAMMA, overlap=overlap, learning_rate=0, tau=0, **options)
        names = ("critic_target", "actor_target", "history_target")
        for target in [getattr(model, name) for name in names if hasattr(model, name)]:  # so that a mix-up shows
            for parameter in target.parameters():
                parameter.data += 0.1 * th.randn_like(parameter)
        batch = get_full_batch(buffer, overlap, n_steps, GAMMA)
        model._sample_histories = lambda batch_size: batch
        model.set_logger(Logger(None, []))

        self.actor = deepcopy(model.actor)
        self.critic = deepcopy(model.critic)
        th.manual_seed(1)
        if self.is_sac:
            self.actions, self.log_prob = self.actor.action_log_prob(batch.observations)
            with th.no_grad():
                self.next_actions, self.next_log_prob = self.actor.action_log_prob(batch.next_observations)
        else:
            self.actions, self.next_actions = (
                self.actor(batch.observations),
                model.actor_target(batch.next_observations),
            )
            self.log_prob = self.next_log_prob = th.zeros(len(self.actions))

        operations = operations_class() if operations_class else model._select_operations(model._get_learner())
        fit_critics = operations.fit_critics

        def record_critic_update(critic, batch, targets, weight, history):
            td_loss = fit_critics(critic, batch, targets, weight, history)
            self.loss = history.add_regularizer(td_loss, weight * len(critic.q_networks))
            optimizers = [critic.optimizer, *history.optimizers]
            self.grads = [p.grad.clone() for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
            return td_loss

        operations.fit_critics, model._select_operations = record_critic_update, lambda *args: operations
        th.manual_seed(1)
        model.train(1)

    def assert_gradients(self, q, target_q, extra_loss, parameters):
        """``q(history, step)`` gives each critic's value."""
        td_terms, actor_terms = [], []
        for i, serial in enumerate(sorted(self.entries)):
            entry, (step,) = self.entries[serial], encode_steps([serial])
            with th.no_grad():
                next_step = th.cat([th.tensor([entry["next_observation"]]).sin(), self.next_actions[i]])
                next_value = (
                    target_q(encode_steps(entry["next_prefix"]), next_step).min() - ENT_COEF * self.next_log_prob[i]
                )
            history = encode_steps(entry["prefix"])
            td_terms.append((entry["reward"] + entry["discount"] * next_value - q(history, step)).square().mean())
            values = q(history, th.cat([step[:1], self.actions[i]]))
            actor_terms.append(ENT_COEF * self.log_prob[i] - (values.min() if self.is_sac else values[0]))
        # SAC averages its two critics' errors and TD3 adds them; λ keeps its weight beside either.
        loss = (1 if self.is_sac else 2) * (th.stack(td_terms).mean() + extra_loss)
        assert_close(self.loss, loss)
        assert_close(self.grads, list(th.autograd.grad(loss, parameters)), atol=1e-4, rtol=1e-3)
        actor_grads = th.autograd.grad(th.stack(actor_terms).mean(), list(self.actor.parameters()))
        assert_close([p.grad for p in self.model.actor.parameters()], list(actor_grads))


@pytest.mark.parametrize(("overlap", "n_steps"), [(0, 1), (2, 1), (0, 3), (2, 3)])
@pytest.mark.parametrize(("history", "history_kwargs"), [*HISTORIES, (RunningMax, {"width": 3})])
@pytest.mark.parametrize("operations_class", [Operations, AcceleratedOperations])
@pytest.mark.parametrize("cls", [HCSAC, HCTD3])
def test_gradients_match_equations_7_to_9(cls, operations_class, history, history_kwargs, overlap, n_steps):
    options = {"history": history, "history_kwargs": history_kwargs, "reg_coef": REG_COEF, "objective": "paper"}
    update = SingleUpdate(cls, overlap, n_steps, operations_class, **options)
    model, h = update.model, deepcopy(update.model.history_model.network)

    def make_q_function(critic, network):
        return lambda steps, step: evaluate_history(network, steps) + th.cat([c(step) for c in critic.q_networks])

    rewarded = [entry for entry in update.entries.values() if entry["interval"]]
    assert 0 < len(rewarded) < len(update.entries)
    regularizer = sum(
        (evaluate_history(h, encode_steps(entry["interval"])) - entry["interval_reward"]) ** 2 for entry in rewarded
    ) / len(rewarded)
    target_q = make_q_function(model.critic_target, model.history_target.network)
    update.assert_gradients(
        make_q_function(update.critic, h),
        target_q,
        REG_COEF * regularizer,
        [*update.critic.parameters(), *h.parameters()],
    )
    assert model.logger.name_to_value["train/history_loss"] == pytest.approx(regularizer.item(), rel=1e-4)


@pytest.mark.parametrize(("overlap", "n_steps"), [(0, 1), (2, 3)])
@pytest.mark.parametrize(("history", "history_kwargs"), HISTORIES)
@pytest.mark.parametrize("cls", [TrajectorySAC, TrajectoryTD3])
def test_gradients_match_equations_11_and_12(cls, history, history_kwargs, overlap, n_steps):
    update = SingleUpdate(cls, overlap, n_steps, history=history, history_kwargs=history_kwargs)

    def make_q_function(critic):
        return lambda steps, step: th.stack(
            [evaluate_history(network, [*steps, step]) for network in critic.q_networks]
        )

    update.assert_gradients(
        make_q_function(update.critic), make_q_function(update.model.critic_target), 0, list(update.critic.parameters())
    )


def test_regularizer_and_explained_variance_match_known_values():
    predictions, rewards, has_reward = th.tensor([[2.0, 0, 3, 7], [1, 0, 3, 5], [1, 0, 1, 1]])[..., None]
    assert compute_regularizer(predictions, rewards, has_reward).item() == pytest.approx((1 + 0 + 4) / 3)
    assert compute_explained_variance(predictions, rewards, has_reward).item() == pytest.approx(1 - (2 / 3) / (8 / 3))
    assert not compute_explained_variance(predictions, 0.1 * has_reward, has_reward).isfinite()
    assert compute_regularizer(*th.zeros(3, 2, 1)) == 0
