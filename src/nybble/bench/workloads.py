"""What is sent to a server, and which rates are taken from its answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nybble.bench.figures import Stream, decode_rate, output_rate, prefill_rate

Rate = Callable[[list[Stream]], float]


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    input_len: int
    output_len: int
    concurrency: int = 1
    num_prompts: int = 1
    picture_side: int = 0  # If set, a prompt is a question about a square picture, not `input_len` tokens.
    figures: Mapping[str, Rate]


WARM_UP = Workload(name="warm-up", input_len=16, output_len=4, figures={})
NAMED = (
    Workload(name="decode", input_len=32, output_len=128, figures={"decode": decode_rate}),
    Workload(name="prefill", input_len=512, output_len=1, figures={"prefill": prefill_rate}),
    Workload(name="crowd", input_len=64, output_len=64, concurrency=16, num_prompts=16, figures={"crowd": output_rate}),
    Workload(
        name="long", input_len=4096, output_len=64, figures={"long_prefill": prefill_rate, "long_decode": decode_rate}
    ),
    Workload(name="picture", input_len=0, output_len=1, picture_side=512, figures={"picture": prefill_rate}),
)


def custom(input_len: int = 128, output_len: int = 128, concurrency: int = 1, num_prompts: int = 0) -> Workload:
    """Without `num_prompts`, each stream sends one prompt."""
    figures: dict[str, Rate] = {"custom": output_rate, "custom_prefill": prefill_rate}
    if output_len > 1:
        figures["custom_decode"] = decode_rate
    num_prompts = num_prompts or concurrency
    return Workload(
        name="custom",
        input_len=input_len,
        output_len=output_len,
        concurrency=min(concurrency, num_prompts),
        num_prompts=num_prompts,
        figures=figures,
    )
