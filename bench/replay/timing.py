"""How long a simulated step takes: by constant speeds, or by the cost model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ...engine.cost.step import ChunkLoad, StepCost, StepLoad
from ...engine.scheduler.batch import ScheduledBatch


class StepTiming(Protocol):
    """The time of a worker's steps."""

    def estimate_prompt_speed(self, measured: float | None) -> float:
        """Return the prompt tokens a second that a worker reports, given what it has measured."""
        ...

    def stage_seconds(
        self, batch: ScheduledBatch, shift: int = 0, num_busy: int = 1
    ) -> list[float]:
        """Return a step's time on each stage.

        Every context counts as `shift` tokens longer. On a CPU, `num_busy` ranks share the cores.
        """
        ...


@dataclass(frozen=True)
class ConstantSpeeds:
    """A step takes the time of its prompt tokens, or of one answer token if that is longer."""

    prompt_speed: float  # each worker's prompt tokens a second
    answer_speed: float  # each answer's tokens a second

    def estimate_prompt_speed(self, measured: float | None) -> float:
        return self.prompt_speed

    def stage_seconds(
        self, batch: ScheduledBatch, shift: int = 0, num_busy: int = 1
    ) -> list[float]:
        step = batch.step
        chunks = zip(batch.requests, step.num_computed, step.num_scheduled, strict=True)
        prompt_tokens = 0
        answer_seconds = 0.0
        for request, start, num_tokens in chunks:
            if num_tokens > 1 or start < request.prompt_length:
                prompt_tokens += num_tokens
            else:
                answer_seconds = 1 / self.answer_speed
        return [max(prompt_tokens / self.prompt_speed, answer_seconds)]


@dataclass(frozen=True)
class ModelledSteps:
    """A step takes what the cost model gives it. On a CPU, the router's work is added."""

    cost: StepCost
    max_batch_tokens: int

    def estimate_prompt_speed(self, measured: float | None) -> float:
        """A worker that has measured nothing yet counts as warm, with the speed of a full step."""
        if measured:
            return measured
        load = StepLoad.prompt(self.max_batch_tokens)
        return self.max_batch_tokens / max(self.cost.stage_seconds(load))

    def stage_seconds(
        self, batch: ScheduledBatch, shift: int = 0, num_busy: int = 1
    ) -> list[float]:
        step = batch.step
        contexts = []
        chunks = []
        for start, num_tokens in zip(step.num_computed, step.num_scheduled, strict=True):
            if num_tokens == 1:
                contexts.append(start + shift)
            else:
                chunks.append(ChunkLoad(start, num_tokens))
        cost = self.cost.shared_by(num_busy) if num_busy > 1 else self.cost
        times = cost.stage_seconds(StepLoad(contexts, chunks=chunks))
        device = self.cost.device
        if step.sampling_indices and not device.is_gpu:
            times[-1] += device.router_step_seconds
            times[-1] += device.router_token_seconds * len(step.sampling_indices)
        return times
