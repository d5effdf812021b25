"""The scheduler's steps and the runner's results: vLLM's `SchedulerOutput` and `ModelRunnerOutput`."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from nybble.core.adapters import NO_ADAPTER
from nybble.core.messages import Adapter, Fault, Request, TokenLogprobs
from nybble.core.multimodal import MultiModalItem

# Under async scheduling, stands for a token that the step before is still sampling. The runner fills it in.
PLACEHOLDER_TOKEN = -2
NO_SLOT = -1  # In place of a slot of the KV cache or of the recurrent states.


class Lookahead(NamedTuple):
    """Asks the drafter for a draft to follow a chunk's result, and gives it room to compute that."""

    tokens: int
    blocks: list[int]  # The block table, up to so many tokens past the chunk's end.
    state_slot: int = NO_SLOT  # For a draft model's recurrent state after each draft token.


class Chunk(Struct, frozen=True, kw_only=True):
    """Consecutive tokens of one request to compute."""

    request_id: int
    start: int  # The first token's position; all before it are in the KV cache.
    token_ids: list[int]
    blocks: list[int] = []  # The block table, from position 0 to at least the chunk's end.
    window_blocks: dict[int, list[int]] = {}  # The same for each sliding window. Entries behind it are stand-ins.
    state_read: int = NO_SLOT  # The slot with the recurrent state before the chunk, unless that is all zeros.
    state_writes: dict[int, int] = {}  # The slot for the state after so many of the request's tokens.
    samples: bool = False  # Whether to sample the token that follows the chunk.
    scored: tuple[int, int] = (0, 0)  # Positions [from, to), within the chunk, that need prompt logprobs.
    adapter_slot: int = NO_ADAPTER
    # How many of the last tokens are a draft. Each position from the one before it is sampled, until one mismatches.
    drafted: int = 0
    lookahead: Lookahead | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draft(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.drafted :]


class Step(Struct, frozen=True):
    """One forward pass, over `chunks`, which may be none. The runner first acts on the other fields, removals first."""

    chunks: list[Chunk]
    admitted: list[Request] = []  # Starting, or resuming after preemption with their output so far.
    released: list[int] = []  # Finished, cancelled or preempted.
    encoded: list[MultiModalItem] = []  # To encode, and to keep in the encoder cache by key.
    evicted: list[bytes] = []  # The keys to drop from the encoder cache.
    adapters: dict[int, Adapter] = {}  # The LoRA adapters to load, by slot.


class ChunkResult(Struct, frozen=True, kw_only=True):
    """What the runner made of one chunk."""

    token_ids: list[int] = []  # If the chunk samples: the accepted draft tokens, and one more token.
    logprobs: list[TokenLogprobs] = []  # One for each, if asked for.
    prompt_logprobs: list[TokenLogprobs] = []
    pooled: bytes = b""  # The vectors that this chunk completes, in float32.
    next_draft: list[int] = []  # For a `Lookahead`: the tokens that may follow.
    draft_seconds: float = 0  # Its share of the drafter's time.
    fault: Fault | None = None  # Ends this request, and no other.

    @property
    def accepted(self) -> int:
        return max(0, len(self.token_ids) - 1)


class Executor(Protocol):
    """Runs steps in the order submitted."""

    @property
    def depth(self) -> int:
        """How many steps may be submitted and not yet collected."""

    def submit(self, step: Step) -> None: ...

    def collect(self) -> list[ChunkResult]:
        """Waits for the oldest step, and returns one result for each of its chunks."""
