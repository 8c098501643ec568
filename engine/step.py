"""The messages between the scheduler and the ranks. They are plain values, to cross processes."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from ..cache.request_blocks import PageCopy
from ..core.messages import SamplingParams
from ..core.prompt import Image

# A larger step keeps the GPU busy for longer than Python takes to launch it, so it is not a graph.
MAX_CAPTURED_TOKENS = 2048
MAX_DRAFTS_PER_STEP = 128  # Over all the requests of one step.
# In `token_ids`: a token that an earlier step samples, and that the rank fills in by itself.
PENDING_TOKEN = -1


class NewRequestData(Struct, frozen=True):
    """What the sampler needs to know before a request samples from its slot for the first time."""

    req_slot: int
    sampling: SamplingParams
    tokens: list[int]
    prompt_length: int


class ImageChunk(Struct, frozen=True):
    """The tokens of one image that a step computes."""

    image: Image
    req_slot: int
    first_index: int  # Of its first token in the step's `token_ids`.
    start: int  # It has tokens [start, stop), counted from the image's first.
    stop: int
    rope_position: int  # Of the image's first token.

    @property
    def indices(self) -> slice:
        """Where its tokens are in the step's `token_ids`."""
        return slice(self.first_index, self.first_index + self.stop - self.start)


class SchedulerOutput(Struct, tag=True):
    """One step of the model. A request's index is its place in the first three lists."""

    req_slots: list[int] = []
    num_computed: list[int] = []  # The position of each request's first token in this step.
    num_scheduled: list[int] = []  # Drafts included.

    token_ids: list[int] = []  # Request after request.
    sampling_indices: list[int] = []  # The requests that sample after their last token.
    num_drafts: list[int] = []  # For each of those. It also samples before each draft.
    # New entries of the block tables, as (group, request slot, block, page).
    table_updates: list[tuple[int, int, int, int]] = []
    # By a request's index: after how many of its tokens in this step it saves recurrent state. The
    # states go to the pages of blocks 1, 2 and so on.
    save_offsets: dict[int, list[int]] = {}
    new_requests: list[NewRequestData] = []
    # A row of the sampler, with a bit for each token that it may give.
    grammar_masks: list[tuple[int, bytes]] = []
    # For prompt logprobs: a request's index, with the token that follows each of its first tokens.
    prompt_targets: list[tuple[int, list[int]]] = []
    # If this is set, only the drafter runs, and it proposes so many tokens for each request. They
    # come back pass by pass: every request's first draft, then the second drafts, and so on.
    # For a block drafter, a request's tokens are its block.
    num_proposals: list[int] = []
    id: int = 0  # Counts the worker's steps, so that a gather can name the one that it waits for.
    images: list[ImageChunk] = []
    # For text after an image: (start, stop, shift) adds `shift` to the RoPE positions of
    # `token_ids[start:stop]`.
    rope_shifts: list[tuple[int, int, int]] = []

    def without_pixels(self) -> SchedulerOutput:
        """Return the step for a rank that does not run the vision tower."""
        images = [replace(chunk, image=chunk.image.without_pixels()) for chunk in self.images]
        return replace(self, images=images)


class CopyPages(Struct, frozen=True, tag=True):
    """Copies whole pages, within the device or between the device and the host."""

    pages: list[PageCopy]


class Ping(Struct, frozen=True, tag=True):
    """Asks a rank to answer at once, ahead of all that it has queued."""


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's raw logprobs of some tokens and, if asked for, of the likeliest alternatives."""

    logprobs: list[float]
    top_tokens: list[list[int]] = []
    top_logprobs: list[list[float]] = []


class SamplerOutput(Struct, frozen=True, array_like=True):
    """The result of one step."""

    tokens: list[int]  # One for each row. It is negative where the logits were not finite.
    logprobs: Logprobs | None = None  # Of `tokens`, if any request asked for them.
    prompt_logprobs: Logprobs | None = None  # Of the tokens in `SchedulerOutput.prompt_targets`.
