"""What is sent to a server, and the figures that are taken from the timestamps of its answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from nybble.core.errors import NybbleError

RATE, TIME = "tok/s", "ms"


@dataclass(frozen=True)
class Stream:
    """One completion, in seconds on a clock that all streams share. The counts are the server's own."""

    sent: float
    arrivals: list[float]  # One per chunk of output; never empty.
    finished: float
    prompt_tokens: int
    output_tokens: int


def prefill_rate(streams: list[Stream]) -> float:
    """Prompt tokens a second, up to each stream's first token."""
    return sum(stream.prompt_tokens for stream in streams) / sum(first_token_times(streams))


def decode_rate(streams: list[Stream]) -> float:
    """Tokens a second within a stream, after its first."""
    if not inter_token_times(streams):
        raise NybbleError(
            "The server sent each answer in one chunk, so decoding cannot be timed. Is a proxy buffering?"
        )
    seconds = sum(stream.finished - stream.arrivals[0] for stream in streams)
    return sum(stream.output_tokens - 1 for stream in streams) / seconds


def output_rate(streams: list[Stream]) -> float:
    """Output throughput: all output tokens, over the time from the first request to the last answer."""
    seconds = max(stream.finished for stream in streams) - min(stream.sent for stream in streams)
    return sum(stream.output_tokens for stream in streams) / seconds


def first_token_times(streams: list[Stream]) -> list[float]:
    """Each stream's time to first token (TTFT)."""
    return [stream.arrivals[0] - stream.sent for stream in streams]


def inter_token_times(streams: list[Stream]) -> list[float]:
    """Every inter-token latency (ITL): the time between two chunks of a stream."""
    return [later - earlier for stream in streams for earlier, later in pairwise(stream.arrivals)]


_Reading = tuple[str, Callable[[list[Stream]], float]]  # A figure's unit, and how it is taken from one round.
_DECODE, _PREFILL, _OUTPUT = (RATE, decode_rate), (RATE, prefill_rate), (RATE, output_rate)
_FIRST_TOKEN: _Reading = TIME, lambda streams: 1000 * max(first_token_times(streams))
_GAP: _Reading = TIME, lambda streams: 1000 * max(inter_token_times(streams))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The requests of one round, and the figures that it gives."""

    name: str
    input_len: int
    output_len: int
    concurrency: int = 1
    num_prompts: int = 1
    top_k: int = 20  # 0 is none.
    top_p: float = 0.95
    image_size: tuple[int, int] | None = None  # If set, a prompt asks about an image of this width and height.
    bystander: "Workload | None" = None  # A stream that decodes from before the prompt until it is answered.
    figures: Mapping[str, _Reading]

    @property
    def sampling(self) -> dict[str, float]:
        """Greedy text falls into loops, which would flatter a server that speculates."""
        return {"ignore_eos": True, "temperature": 1.0, "top_k": self.top_k, "top_p": self.top_p}


WARM_UP = Workload(name="warm-up", input_len=16, output_len=4, figures={})
_BYSTANDER = Workload(name="bystander", input_len=32, output_len=2048, figures={})
NAMED = (
    Workload(name="decode", input_len=32, output_len=128, figures={"decode": _DECODE}),
    Workload(name="plain_decode", input_len=32, output_len=128, top_k=0, top_p=1.0, figures={"plain_decode": _DECODE}),
    Workload(name="few", input_len=8, output_len=96, concurrency=4, num_prompts=4, figures={"few": _OUTPUT}),
    Workload(name="prefill", input_len=512, output_len=1, figures={"prefill": _PREFILL}),
    Workload(name="crowd", input_len=64, output_len=64, concurrency=16, num_prompts=16, figures={"crowd": _OUTPUT}),
    Workload(name="long", input_len=4096, output_len=64, figures={"long_prefill": _PREFILL, "long_decode": _DECODE}),
    Workload(name="gap", input_len=4096, output_len=1, bystander=_BYSTANDER, figures={"gap": _GAP}),
    Workload(name="picture", input_len=0, output_len=1, image_size=(512, 512), figures={"picture": _FIRST_TOKEN}),
    Workload(name="photo", input_len=0, output_len=1, image_size=(1024, 768), figures={"photo": _FIRST_TOKEN}),
)


def custom(input_len: int = 128, output_len: int = 128, concurrency: int = 1, num_prompts: int = 0) -> Workload:
    """A workload of the user's own shape. Without `num_prompts`, each stream sends one prompt."""
    figures = {"custom": _OUTPUT, "custom_prefill": _PREFILL}
    if output_len > 1:
        figures["custom_decode"] = _DECODE
    num_prompts = num_prompts or concurrency
    return Workload(
        name="custom",
        input_len=input_len,
        output_len=output_len,
        concurrency=min(concurrency, num_prompts),
        num_prompts=num_prompts,
        figures=figures,
    )
