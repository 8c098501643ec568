"""Samples of a deployment's load, as placement sees it. The autoscaler decides from them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ...core.messages import Peer, WorkerQueue
from .load import LoadTable


@dataclass(frozen=True)
class WorkerLoad:
    """One worker in rotation, at the moment of a sample."""

    peer: Peer
    answers: int  # placed on it and unfinished, whether or not they have begun
    waiting: int  # the requests in its queue, as far as it lists them
    queued_tokens: int  # prompt tokens that it has yet to compute
    cache_usage: float
    prompt_tokens_per_second: float
    hit_tokens: int  # that prompts have found in its cache since the previous sample


@dataclass(frozen=True)
class LoadSample:
    """The load at one moment, and the work of the `seconds` before it."""

    seconds: float
    workers: list[WorkerLoad]
    streaming: int  # the answers that have their first token
    prompts: int  # that were placed
    uncached_tokens: int  # of those prompts
    completion_tokens: int


class LoadMeter:
    """Counts the work that is placed between two samples."""

    def __init__(self, load: LoadTable) -> None:
        self._load = load
        self._queues: dict[int, WorkerQueue] = {}  # by slot
        self._hit_tokens: Counter[int] = Counter()  # by slot
        self._num_prompts = 0
        self._num_uncached = 0

    def set_queue(self, slot: int, queue: WorkerQueue) -> None:
        self._queues[slot] = queue

    def remove(self, slot: int) -> None:
        self._queues.pop(slot, None)
        self._hit_tokens.pop(slot, None)

    def count_prompt(self, num_uncached: int, local_hits: dict[int, float]) -> None:
        self._num_prompts += 1
        self._num_uncached += num_uncached
        for slot, num_tokens in local_hits.items():
            self._hit_tokens[slot] += int(num_tokens)

    def take_sample(self, seconds: float, streaming: int, completion_tokens: int) -> LoadSample:
        """Return a sample, and begin to count for the next."""
        load = self._load
        in_rotation = [
            slot for slot, peer in load.peers.items() if load.in_rotation[peer.role][slot]
        ]
        sample = LoadSample(
            seconds=seconds,
            workers=[self._describe_worker(slot) for slot in in_rotation],
            streaming=streaming,
            prompts=self._num_prompts,
            uncached_tokens=self._num_uncached,
            completion_tokens=completion_tokens,
        )
        self._hit_tokens.clear()
        self._num_prompts = 0
        self._num_uncached = 0
        return sample

    def _describe_worker(self, slot: int) -> WorkerLoad:
        load = self._load
        queue = self._queues.get(slot)
        return WorkerLoad(
            peer=load.peers[slot],
            answers=int(load.num_running[slot]),
            waiting=len(queue.waiting) if queue else 0,
            queued_tokens=int(load.queued_tokens[slot]),
            cache_usage=queue.cache_usage if queue else 0.0,
            prompt_tokens_per_second=load.prefill_speed.by_slot.item(slot),
            hit_tokens=self._hit_tokens[slot],
        )
