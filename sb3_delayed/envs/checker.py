"""``check_intervals``: an environment's intervals, whether redistribution can help, and what looks mistaken."""

from collections.abc import Iterator
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import COLLECTED, END, USES_MARKS
from sb3_delayed.envs.random_trial import run_random_trial
from sb3_delayed.redistribution.fitting import MIN_TRUSTED_COUNT
from sb3_delayed.redistribution.intervals import get_stored_intervals
from sb3_delayed.redistribution.model import RewardModel
from sb3_delayed.validation import check_integer


@dataclass(frozen=True)
class IntervalReport:
    """
    What ``check_intervals`` saw.

    :param flagged: whether the environment sets ``info["interval_end"]`` or ``info["reward_tag"]``
    :param lengths: the length of each interval that received a reward
    :param n_abandoned: how many intervals were truncated without a reward
    :param prizes: whether training would leave the rewards seen so far where they arrive, as it does a goal's
    :param redistributes: whether training would redistribute rewards; None if there are too few intervals to tell
    :param recommended_algorithm: the name of the class for the environment's actions
    :param findings: the sentences that describe the intervals, and the evidence for ``redistributes``
    :param problems: likely mistakes, each with its fix
    """

    flagged: bool
    lengths: np.ndarray
    n_abandoned: int
    prizes: bool
    redistributes: bool | None
    recommended_algorithm: str
    findings: list[str]
    problems: list[str]

    def __str__(self) -> str:
        problems = [f"Problem: {problem}" for problem in self.problems]
        return "\n".join([*self.findings, f"Use {self.recommended_algorithm}.", *problems])


def _recommend_algorithm(env: VecEnv) -> str:
    if isinstance(env.action_space, spaces.Box):
        return "HCSAC"
    if is_masking_supported(env):
        return "HCMaskablePPO"
    return "HCDQN" if isinstance(env.action_space, spaces.Discrete) else "HCPPO"


def _has_evidence(buffer: IntervalReplayBuffer) -> bool:
    """Return whether enough intervals have a known reward, and not all of those rewards are 0."""
    intervals = get_stored_intervals(buffer, slice(None))
    last = buffer.get_last_steps(intervals)[buffer.has_target(intervals, 0)]
    rewards = buffer.rewards.take(last)[buffer.index.flags.take(last) & END > 0]
    return len(rewards) >= MIN_TRUSTED_COUNT and bool(rewards.any())


def _describe_intervals(buffer: IntervalReplayBuffer, report: IntervalReport) -> Iterator[str]:
    lengths = report.lengths
    if buffer.tag_ledger.is_in_use:
        yield "Rewards are tagged. Train on a new environment, because this one may still deliver the tags issued here."
        if buffer.tag_ledger.arrival_count > 0:
            yield f"Nearly all amounts arrive within {buffer.index.waiting_row_count} steps."
    else:
        source = 'info["interval_end"]' if report.flagged else "a non-zero reward"
        yield f"Intervals end at {source}, or at termination."
    if len(lengths) > 0:
        low, mean, high = lengths.min(), lengths.mean(), lengths.max()
        yield f"{len(lengths)} received a reward, {low} to {high} steps long (mean {mean:.1f})."


def _describe_selection(model: RewardModel, report: IntervalReport, uses_tags: bool) -> str:
    if report.redistributes is None:
        return (
            f"These are too few intervals to tell whether earlier steps predict the reward: raise n_steps until "
            f"{MIN_TRUSTED_COUNT} have a known reward, and some are not 0."
        )
    if report.lengths.max() == 1:
        if uses_tags:
            return "Each interval is one step, so there is nothing more to redistribute."
        return "The reward is dense, so training will equal the base algorithm's: expect no gain in return."
    selector = model.optimizer_state.selector
    r2, last_step_r2 = selector.compute_scores()
    scores = (
        "it never varied"
        if np.isnan(r2)
        else f"held-out R² {r2:.2f} from all steps, {last_step_r2:.2f} from the last step"
    )
    if selector.prefers_additive:
        return f"Earlier steps predict the reward ({scores}), so training will redistribute it."
    finding = f"Earlier steps have not been shown to predict the reward ({scores}), so a gain is uncertain. "
    if report.redistributes:
        return finding + "Training will redistribute it, because the agent cannot control when intervals end."
    return finding + "Training leaves it where it arrives until they do; detect_prizes=False always redistributes."


def _find_spikes(rewards: np.ndarray) -> np.ndarray:
    """Return a mask of the rewards that are outliers."""
    deviations = np.abs(rewards - np.median(rewards))
    return deviations > 10 * np.percentile(deviations, 75) + 1e-6 * np.abs(rewards).max()


def _find_problems(buffer: IntervalReplayBuffer, report: IntervalReport) -> Iterator[str]:
    rewards, ends, lengths = buffer.rewards.ravel(), buffer.index.flags & END > 0, report.lengths
    if len(lengths) == 0:
        yield (
            f"no interval received a reward in {buffer.size()} steps. If random actions rarely earn one, raise "
            "n_steps; if an interval's reward can be zero, mark the ends with MarkIntervals."
        )
    if report.n_abandoned > 0 and (report.flagged or not report.prizes):
        yield (
            f"{report.n_abandoned} episode(s) were truncated in mid-interval, so those steps got no reward. If they "
            "should, put the time limit inside the delay wrapper, or give the reward and set "
            'info["interval_end"] on the last step.'
        )
    if buffer.tag_ledger.is_in_use:
        if buffer.tag_ledger.arrival_count == 0:
            yield (
                f'no tagged amount arrived in {buffer.size()} steps. Set info["tagged_rewards"], or raise n_steps '
                "above the delay; amounts that come through model.add_reward cannot be seen here."
            )
        return
    if report.flagged:
        if rewards.any() and len(lengths) > 1 and not rewards[ends].any():
            yield (
                "every flagged step has reward 0 while other steps are rewarded. "
                'Set info["interval_end"] on the step that carries the interval reward.'
            )
        elif np.mean(rewards != 0) < 0.5 and np.abs(rewards[~ends]).sum() > np.abs(rewards[ends]).sum() / 2:
            yield (
                f"{np.count_nonzero(rewards[~ends])} large rewards arrived on steps with no flag, and count as "
                "immediate rewards. If they are interval rewards, flag them; a wrapper that repeats actions must go "
                "inside the delay."
            )
        return
    if np.mean(rewards != 0) > 0.5 and (spikes := _find_spikes(rewards)).any():
        period = np.gcd.reduce(buffer.index.trajectory_offsets[spikes] + np.int64(1))
        example = f"every={period}" if period > 1 and spikes.sum() > 2 else "when=lambda obs, reward, info: ..."
        yield (
            f"most steps have a small reward and {spikes.sum()} have a far larger one. If those are interval rewards "
            "among immediate rewards, each step now counts as an interval of its own and nothing is credited to "
            f"earlier steps. Mark the ends: MarkIntervals(env, {example})."
        )
    period = np.gcd.reduce(lengths) if len(lengths) > 4 else 1
    if period > 1 and lengths.max() > lengths.min():
        yield (
            f"the lengths are different multiples of {period}, as when a reward of zero hides an interval's end. "
            f"If so, use MarkIntervals(env, every={period})."
        )


def check_intervals(
    env: gym.Env | VecEnv, n_steps: int = 3000, verbose: bool = True, seed: int | None = 0
) -> IntervalReport:
    """
    Take random valid actions. Report the intervals, whether earlier steps predict their rewards, and likely mistakes.

    :param env: the environment, with all of its wrappers; it is reset
    :param n_steps: steps to take in each environment
    :param verbose: print the report
    :param seed: for the environment, the actions and the reward model
    """
    vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    buffer, model = run_random_trial(vec_env, check_integer("n_steps", n_steps, 1), seed)
    index, ends = buffer.index, buffer.index.flags & END > 0
    lengths = index.offsets[ends] + 1
    report = IntervalReport(
        flagged=bool((index.next_flags[COLLECTED] & USES_MARKS).any()),
        lengths=lengths,
        n_abandoned=int(np.sum((buffer.dones.ravel() > 0) & ~ends)),
        prizes=not model.redistributes,
        redistributes=bool(model.redistributes and lengths.max() > 1) if _has_evidence(buffer) else None,
        recommended_algorithm=_recommend_algorithm(vec_env),
        findings=[],
        problems=[],
    )
    report.findings.extend(_describe_intervals(buffer, report))
    report.findings.append(_describe_selection(model, report, buffer.tag_ledger.is_in_use))
    report.problems.extend(_find_problems(buffer, report))
    if verbose:
        print(report)
    return report
