"""A replay buffer made of plain lists, written from the rules and sharing no code with the real one."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from sb3_delayed import IntervalReplayBuffer


@dataclass
class Step:
    serial: int
    observation: float
    reward: float
    terminated: bool
    mark: bool | None
    uses_marks: bool
    has_lost_next_observation: bool = False
    amount: float = 0  # the part of the reward that arrived with a tag

    @property
    def is_interval_end(self):
        return self.terminated or (bool(self.mark) if self.uses_marks else self.reward != 0)


@dataclass
class Trajectory:
    has_unseen_start: bool = False
    steps: list[Step] = field(default_factory=list)


class ListBuffer:
    """Keeps every step, in trajectories. Serial numbers count the steps from 1, in the order of storage."""

    def __init__(self, row_count, n_envs, optimize_memory_usage):
        self.n_envs, self.optimize_memory_usage = n_envs, optimize_memory_usage
        self.capacity = row_count - optimize_memory_usage
        self.steps, self.trajectories = {}, []
        self.current, self.marked_streams = {}, set()  # by (stream, env)
        # Tags, in the collected stream: the steps of each (env, tag), and each environment's last step and open tag.
        self.tagged_steps, self.last_collected, self.open_tags, self.dropped_count = {}, {}, {}, 0

    @property
    def oldest_serial(self):
        started_row_count = -(-len(self.steps) // self.n_envs)
        return max(started_row_count - self.capacity, 0) * self.n_envs + 1

    def start_trajectory(self, stream, env, has_unseen_start=False):
        self.current[stream, env] = Trajectory(has_unseen_start)
        self.trajectories.append(self.current[stream, env])

    def truncate_trajectories(self):
        self.current.clear()
        if self.optimize_memory_usage:
            for step in list(self.steps.values())[-self.n_envs :]:
                step.has_lost_next_observation = True

    def get_last_step(self, stream, env):
        trajectory = self.current.get((stream, env))
        return trajectory.steps[-1] if trajectory and trajectory.steps else None

    def get_next_observation(self, step):
        if self.optimize_memory_usage and step.serial + self.n_envs in self.steps:
            return self.steps[step.serial + self.n_envs].observation
        return step.serial + 0.5

    def is_continued(self, step, observation):
        return step.serial >= self.oldest_serial and self.get_next_observation(step) == observation

    def add_tagged(self, env, observation, reward, ending, mark, tag, amounts):
        previous, open_tag = self.last_collected.get(env), self.open_tags.get(env)
        continues = tag is not None and tag == open_tag and self.get_last_step("collected", env) is previous
        is_open = open_tag is not None if env in self.open_tags else previous and not previous.is_interval_end
        if is_open and not continues:
            previous.mark = previous.uses_marks = True
        self.marked_streams.add(("collected", env))
        self.add(
            "collected", env, observation, reward, ending, mark is not False if tag is None else ending is not None
        )
        step = self.steps[len(self.steps)]
        if continues:
            step.amount, previous.reward = previous.amount, previous.reward - previous.amount
            step.reward += step.amount
        if tag is not None:
            self.tagged_steps[env, tag] = step
        self.open_tags[env] = None if ending else tag
        for earlier_tag, amount in amounts.items():
            self.add_reward(env, earlier_tag, amount)

    def add_reward(self, env, tag, amount):
        step = self.tagged_steps[env, tag]
        if step.serial < self.oldest_serial:
            self.dropped_count += 1
        else:
            step.reward, step.amount = step.reward + amount, step.amount + amount

    def add(self, source, env, observation, reward, ending, mark):
        stream, serial = "collected" if source == "collected" else "external", len(self.steps) + 1
        is_timeout_lost = ending == "truncated" and self.optimize_memory_usage  # only the infos tell it
        terminated = ending == "terminated" or (is_timeout_lost and source == "written")
        uses_marks = source != "written" and (stream, env) in self.marked_streams
        step = self.steps[serial] = Step(serial, observation, reward, terminated, mark, uses_marks, is_timeout_lost)
        previous = self.get_last_step(stream, env)
        if (stream, env) not in self.current:
            self.start_trajectory(stream, env)
        elif stream == "external" and previous and not self.is_continued(previous, observation):
            self.start_trajectory(stream, env, has_unseen_start=True)
        self.current[stream, env].steps.append(step)
        if mark is not None and not uses_marks:
            self.marked_streams.add((stream, env))
            for earlier in self.current[stream, env].steps:
                earlier.uses_marks = True
        if stream == "collected":
            self.last_collected[env] = None if ending else step
        if ending is not None:
            del self.current[stream, env]

    def get_returns(self, n_steps=1, gamma=0.9):
        """Return the n-step reward, the discount and the next observation of every stored step, by serial."""
        result = {}
        for trajectory in self.trajectories:
            for t, step in enumerate(trajectory.steps):
                if step.serial < self.oldest_serial:
                    continue
                span = trajectory.steps[t : t + n_steps]
                is_terminal = span[-1].terminated or span[-1].has_lost_next_observation
                result[step.serial] = {
                    "reward": round(sum(gamma**k * later.reward for k, later in enumerate(span)), 4),
                    "discount": 0 if is_terminal else round(gamma ** len(span), 4),
                    "next_observation": self.get_next_observation(span[-1]),
                }
        return result

    def get_transitions(self, overlap=0, n_steps=1, gamma=0.9):
        """Return every transition whose history was seen and is stored, by serial. None in a history is padding."""
        result, returns = {}, self.get_returns(n_steps, gamma)
        for trajectory in self.trajectories:
            steps = trajectory.steps
            serials = [None] * overlap + [step.serial for step in steps]
            starts = [0]  # of the interval that step t belongs to
            for t, step in enumerate(steps):
                starts.append(t + 1 if step.is_interval_end else starts[-1])
            histories = [serials[start : t + overlap] for t, start in enumerate(starts)]
            for t, step in enumerate(steps):
                is_overwritten = min(filter(None, [*histories[t], step.serial])) < self.oldest_serial
                if is_overwritten or (trajectory.has_unseen_start and starts[t] == 0):
                    continue
                end = next((u for u in range(t, len(steps)) if steps[u].is_interval_end), None)
                result[step.serial] = returns[step.serial] | {
                    "prefix": histories[t],
                    "next_prefix": histories[min(t + n_steps, len(steps))],
                    "interval": [] if end is None else [*histories[end], steps[end].serial],
                    "interval_reward": 0 if end is None else steps[end].reward,
                }
        return result


class BufferPair:
    """A real buffer and a list buffer that receive the same steps. A step's action is minus its serial number."""

    def __init__(self, row_count, n_envs, optimize_memory_usage=False):
        box = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.actual = IntervalReplayBuffer(
            row_count * n_envs, box, box, "cpu", n_envs, optimize_memory_usage, not optimize_memory_usage
        )
        self.expected = ListBuffer(row_count, n_envs, optimize_memory_usage)

    def add(self, events, source="collected", continues=True, tags=None):
        """
        Store one row.

        :param events: one (reward, ending, mark) for each environment; ending is None, "terminated" or "truncated"
        :param source: "collected" as by an algorithm, "added" by a call of ``add``, or "written" into the arrays
        :param continues: whether an external step starts at the previous one's next observation; any other step's
            observation is its serial number
        :param tags: for a collected row, one (tag, amounts by tag) for each environment
        """
        serials = np.float32(len(self.expected.steps) + 1 + np.arange(len(events)))[:, None]
        obs = serials.copy()
        for env in range(len(events)):
            if source != "collected" and continues and (previous := self.expected.get_last_step("external", env)):
                obs[env] = previous.serial + 0.5
        rewards, endings, marks = zip(*events, strict=True)
        infos = [{} if mark is None else {"interval_end": np.bool_(mark)} for mark in marks]
        for info, ending in zip(infos, endings, strict=True):
            info["TimeLimit.truncated"] = ending == "truncated"
        rewards = list(rewards)
        for env, (tag, amounts) in enumerate(tags or []):
            infos[env] |= {"reward_tag": tag, "tagged_rewards": amounts}
            rewards[env] += sum(amounts.values())
        row = obs, serials + 0.5, -serials, np.float32(rewards), np.array([e is not None for e in endings]), infos
        if source == "written":
            self._write_row(*row)
        else:
            with self.actual.collect() if source == "collected" else nullcontext():
                self.actual.add(*row)
        for env, (reward, ending, mark) in enumerate(events):
            if tags or (source == "collected" and env in self.expected.open_tags):
                self.expected.add_tagged(
                    env, obs[env].item(), reward, ending, mark, *(tags[env] if tags else (None, {}))
                )
            else:
                self.expected.add(source, env, obs[env].item(), reward, ending, None if source == "written" else mark)

    def _write_row(self, obs, next_obs, actions, rewards, dones, infos):
        buffer, row = self.actual, self.actual.pos
        if buffer.size() >= self.expected.capacity:  # a row that is overwritten before it is indexed is unknown
            buffer.synchronize()
        buffer.pos = (row + 1) % buffer.buffer_size
        buffer.full |= buffer.pos == 0
        buffer.observations[row], buffer.actions[row] = obs, actions
        buffer.rewards[row], buffer.dones[row] = rewards, dones
        if buffer.optimize_memory_usage:
            buffer.observations[buffer.pos] = next_obs
        else:
            buffer.next_observations[row] = next_obs
            buffer.timeouts[row] = [info["TimeLimit.truncated"] for info in infos]

    def add_intervals(self, lengths):
        """Collect intervals of the given lengths, each with the reward 1, in every environment."""
        for length in lengths:
            for step in range(1, length + 1):
                self.add([(float(step == length), None, None)] * self.actual.n_envs)
        return self

    def edit_reward(self, serial, reward):
        self.actual.rewards.flat[(serial - 1) % self.actual.rewards.size] = self.expected.steps[serial].reward = reward


def get_prefix_rows(histories, index):
    """Return the rows of ``histories`` that make up the prefix with the given ``*_index``."""
    start = 0
    for count, time in histories.shapes:
        if start < index <= start + count * time:
            return list(range(start + (index - start - 1) // time * time, index))
        start += count * time
    assert index == 0
    return []


def read_returns(batch, reference):
    """Return a batch of a ``BufferPair`` as (serial, entry) pairs, in the form of ``ListBuffer.get_returns``."""
    serials = (-batch.actions).int().flatten().tolist()
    assert batch.observations.flatten().tolist() == [reference.steps[serial].observation for serial in serials]
    columns = (column.flatten().tolist() for column in (batch.rewards, batch.discounts, batch.next_observations))
    return [
        (serial, {"reward": round(reward, 4), "discount": round(discount, 4), "next_observation": next_observation})
        for serial, reward, discount, next_observation in zip(serials, *columns, strict=True)
    ]


def read_transitions(batch, reference):
    """Return a batch of a ``BufferPair`` as (serial, entry) pairs, in the form of ``ListBuffer.get_transitions``."""
    histories, entries = batch.histories, read_returns(batch, reference)
    serials = (-histories.actions).int().flatten().tolist()
    assert histories.observations.flatten().tolist() == [reference.steps[serial].observation for serial in serials]
    assert histories.has_reward.flatten().tolist() == (histories.interval_index > 0).tolist()
    if histories.mask is not None:
        serials = [serial if mask else None for serial, mask in zip(serials, histories.mask.flatten(), strict=True)]
    for i, (_, entry) in enumerate(entries):
        for name in ("prefix", "next_prefix", "interval"):
            rows = get_prefix_rows(histories, int(getattr(histories, f"{name}_index")[i]))
            entry[name] = [serials[row] for row in rows]
        entry["interval_reward"] = histories.interval_rewards[i].item()
    return entries


def get_stored_indices(buffer):
    """Return the stream index of every stored step, in order within each stream."""
    buffer.synchronize()
    return np.sort(buffer.index.get_stored(np.arange(buffer.index.stored_row_count * buffer.n_envs)))


def get_full_batch(buffer, overlap=0, n_steps=1, gamma=0.9, env=None):
    """Return every transition that has a complete history, once."""
    indices = get_stored_indices(buffer)
    return buffer.get_history_batch(indices[buffer.index.has_history(indices, overlap)], env, gamma, n_steps, overlap)
