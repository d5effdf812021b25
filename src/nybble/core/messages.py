"""The messages between the frontend and the engine: requests go in, and each step's outputs come back."""

from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from nybble.core.adapters import LoraWeights
from nybble.core.multimodal import MultiModalItem
from nybble.core.plan import Plan
from nybble.core.pooling import Method
from nybble.core.reasoning import ReasoningFormat


class ModelFiles(Struct, frozen=True):
    """Where a model's small files are. `repository` is set when its weights may still have to be downloaded."""

    folder: str
    repository: str | None = None
    gguf: str | None = None  # The GGUF that the folder was written for: its path, or owner/repository/file.
    commit: str | None = None  # Of that GGUF's repository.


class Adapter(Struct, frozen=True, weakref=True):
    """A LoRA adapter that has been checked against the model."""

    name: str
    key: bytes  # A digest of its updates.
    updates: dict[str, LoraWeights]  # By matrix. Left out in transit once the engine has been sent them.

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates.values())


class GrammarVocabulary(Struct, frozen=True):
    """What llguidance needs to know of a model's tokens."""

    tokenizer: str  # The text of tokenizer.json.
    size: int  # The model's vocabulary size, which is the length of its logits.
    end_token_ids: list[int]
    surplus: int = 0  # How many more tokens the tokenizer has. Gemma 3's text models lack its token for images.


class Grammar(Struct, frozen=True, kw_only=True):
    """The constraint of a request with structured output, required tool calls or a thinking budget."""

    source: str = ""  # llguidance's grammar, which has compiled in the frontend's sandbox. If empty, anything matches.
    thinking: ReasoningFormat | None = None  # Thinking may come first, and the source does not apply to it.
    allows_thinking: bool = False  # The opening tag is allowed even where the source would not allow it.
    thinking_budget: int | None = None
    hidden_token_ids: frozenset[int] = frozenset()  # The special tokens that the detokenizer skips.
    vocabulary: GrammarVocabulary | None = None  # It is large, so each engine is sent it only once.
    compiled: Any = None  # Set in the engine's process: the compiled grammar, or the exception that compiling raised.


class Sampling(Struct, frozen=True, kw_only=True):
    """The sampling parameters of one request, with every default resolved and every value checked."""

    max_tokens: int  # 0 only scores the prompt. The prompt plus this fits the context.
    seed: int = 0  # 0 to 2**64 - 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int = 0  # If not 0, the three penalties count just the last so many tokens, the prompt's included.
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []
    grammar: Grammar | None = None
    min_tokens: int = 0
    stop_token_ids: list[int] = []
    end_token_ids: list[int] = []
    ignore_eos: bool = False  # End tokens do not stop the choice, though `min_tokens` still masks them.
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.
    logprob_token_ids: list[int] = []  # Tokens to report in place of the likeliest.
    prompt_logprobs: int | None = None
    distributions_from: int | None = None  # The prompt's scores from this position on cover the whole vocabulary.

    def wants_distribution(self, position: int) -> bool:
        return self.distributions_from is not None and position >= self.distributions_from

    @property
    def needs_history(self) -> bool:
        """Whether the host must know a token before the next can be sampled."""
        return self.grammar is not None or any(len(word) > 1 for word in self.bad_words)


def tenant_salt(tenant: int | None, cache_salt: str) -> str:
    """Returns a `cache_salt` that no other API key can send. `tenant` numbers the key, or is None without keys."""
    return cache_salt if tenant is None else f"{tenant}:{cache_salt}"


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """A request to the engine, for one choice. With `output`, it resumes an interrupted one where that left off."""

    id: int
    prompt: list[int]
    sampling: Sampling
    output: list[int] = []
    priority: int = 0
    cache_salt: str = ""
    adapter: Adapter | None = None
    mm_items: list[MultiModalItem] = []  # In the prompt's order.
    # Where a model lays images out in space and time: an int32 time, row and column for each token of the prompt,
    # and for the one after it, from which the output counts on. Otherwise a token's position is its index.
    # An encoder's tokens have the same three numbers, of which the first is the position and the second the type.
    positions: bytes = b""
    pooling: list[Method] = []  # If set, nothing is generated, and the one output has the pooled vectors.

    def plain(self) -> "Request":
        """Returns this request made greedy and without options, so that the sampler cannot refuse it."""
        return replace(self, sampling=Sampling(max_tokens=self.sampling.max_tokens))

    def isolated(self, tenant: int | None) -> "Request":
        """Returns this request salted, so that it shares cached blocks and images only within its tenant and salt."""
        if not (salt := tenant_salt(tenant, self.cache_salt)):
            return self
        digest = sha256(salt.encode(errors="surrogatepass")).digest()
        mm_items = [replace(mm_item, key=sha256(digest + mm_item.key).digest()) for mm_item in self.mm_items]
        return replace(self, cache_salt=salt, mm_items=mm_items)

    def with_grammar(self, grammar: Grammar | None) -> "Request":
        return replace(self, sampling=replace(self.sampling, grammar=grammar))


class Cancel(Struct, frozen=True, tag=True):
    """Ends a request with no further output. An unknown or finished id is ignored."""

    id: int


Command = Request | Cancel
POSITION_BYTES = 12  # Of one token, in `Request.positions`.


class TokenLogprobs(Struct, frozen=True, omit_defaults=True):
    """The logprobs at one position, before bias, penalties and temperature."""

    logprob: float
    rank: int  # 1 is the likeliest.
    top_ids: list[int]  # Best first, or else the request's `logprob_token_ids`.
    top_logprobs: list[float]
    distribution: bytes = b""  # If asked for: every token's logprob, in float32.
    top_ranks: list[int] = []  # Only for `logprob_token_ids`.


class Fault(Struct, frozen=True):
    """Why one request failed."""

    message: str
    is_client_error: bool = False  # As when the request's own constraints left no token to choose.


class EngineOutput(Struct, frozen=True, kw_only=True):
    """What one step added to one request. A request's first output comes when its whole prompt has been read."""

    request_id: int
    token_ids: list[int] = []  # Includes the stop or end token that finished the request.
    logprobs: list[TokenLogprobs] = []  # One per token, if asked for.
    prompt_logprobs: list[TokenLogprobs] = []  # First output only: one per prompt token but the first.
    cached_tokens: int = 0  # First output only: prompt tokens found in the prefix cache.
    queued_seconds: float = 0.0  # First output only.
    pooled: bytes = b""  # For a request that pools: its vectors, in float32.
    finish: Literal["stop", "length", "error"] | None = None
    fault: Fault | None = None


class SchedulerStats(Struct, kw_only=True):
    """The engine's state after a step. The counters run from its start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # The share of KV cache blocks that live requests hold.
    step_tokens: int = 0
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    encoded_mm_items: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    restarts: int = 0


class StepReport(Struct, frozen=True, tag=True):
    """The outputs of one step. One is also sent after commands that left nothing to run."""

    outputs: list[EngineOutput]
    stats: SchedulerStats


class EngineReady(Struct, frozen=True, tag=True):
    """Says that the engine has loaded and checked the model."""

    plan: Plan
    phase_seconds: dict[str, float]
