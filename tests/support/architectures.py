"""Serves a tiny model of every decoder architecture in the installed transformers, and compares it with that.

With no arguments it rewrites docs/architectures.md. It fails if any architecture disagrees or crashes.
"""

import argparse
import logging
import random
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from nybble.core.errors import StartupError
from nybble.models.fallback.graph import UnsupportedError
from tests.support.decoders import CONTEXT, DECODERS, VOCABULARY, WINDOW, tiny_model
from tests.support.engines import request, run, start

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
TOLERANCE = 2e-3  # On each logprob.
_DRAFTER = "It drafts from another model's hidden states and KV cache"
_NOT_BUILT = {
    "gemma3n": "Its vision encoder needs the timm package. Its decoder is gemma3n_text",
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _DRAFTER),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "It generates audio from a text encoder's states"),
}
_REFUSAL = re.compile(r"\w+ cannot be served through transformers: (.*)\. Use a model .*")


class Outcome(NamedTuple):
    kind: str  # native, fallback, refused, unbuildable, disagrees or crashes
    detail: str = ""


def compare(folder, model, **options):
    """Serves prompts together and in chunks, and then one from the prefix cache. Returns the largest error and plan."""
    draw = random.Random(0)
    prompts = [draw.choices(range(20, VOCABULARY), k=length) for length in (45, 3, 22)]
    options = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 4} | options
    engine = start(folder, threads=1, max_model_len=CONTEXT - 16, **options)
    try:
        cold, _ = run(engine, [request(n, each, max_tokens=4, logprobs=8) for n, each in enumerate(prompts)])
        prompts.append(prompts[0] + draw.choices(range(20, VOCABULARY), k=9))
        warm, _ = run(engine, [request(9, prompts[-1], max_tokens=4, logprobs=8)])
    finally:
        engine.close()
    assert warm[0].cached_tokens > 2 * WINDOW
    errors = []
    for prompt, answer in zip(prompts, cold + warm, strict=True):
        assert len(answer.token_ids) == 4, answer.fault
        fed = answer.token_ids[:-1]
        whole = model(input_ids=torch.tensor([prompt + fed]), use_cache=False).logits[0, -4:]
        logits = torch.cat([whole, decoded(model, prompt, fed)])
        for found, expected in zip(2 * answer.logprobs, logits.log_softmax(1), strict=True):
            errors.append(torch.tensor(found.top_logprobs) - expected[found.top_ids])
    return float(torch.cat(errors).abs().max()), engine.ready.plan


def decoded(model, prompt, tokens):
    """The logits from transformers' own KV cache, which a model may use otherwise than its mask says."""
    caches, logits = {}, []
    for step in prompt, *([token] for token in tokens):
        output = model(input_ids=torch.tensor([step]), use_cache=True, **caches)
        caches = {name: each for name, each in output.items() if isinstance(each, transformers.Cache)}
        logits.append(output.logits[0, -1])
    return torch.stack(logits)


def try_architecture(model_type, **options):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_model(model_type)
            model(input_ids=torch.arange(20, 70)[None], use_cache=False)
            model.save_pretrained(folder)
        except Exception as error:
            return Outcome("unbuildable", _NOT_BUILT.get(model_type) or textwrap.shorten(repr(error), 200))
        try:
            error, plan = compare(folder, model, **options)
        except Exception as failure:
            is_deliberate = isinstance(failure, StartupError) and isinstance(failure.__cause__, UnsupportedError | None)
            if is_deliberate and (refusal := _REFUSAL.fullmatch(str(failure))):
                return Outcome("disagrees" if "differ from transformers'" in refusal[1] else "refused", refusal[1])
            return Outcome("crashes", traceback.format_exc(-4))
    if not error <= TOLERANCE:
        return Outcome("disagrees", f"a logprob differs by {error:.4f}")
    return Outcome("fallback" if "transformers" in plan.family else "native")


def write_page(outcomes):
    def names(kind):
        return [name for name, outcome in outcomes.items() if outcome.kind == kind]

    def listed(kind):
        return textwrap.fill(", ".join(f"`{name}`" for name in names(kind)) + ".", 120, break_on_hyphens=False)

    def table(kind):
        rows = (f"| `{name}` | {outcomes[name].detail.replace('`', '')} |" for name in names(kind))
        return "\n".join(["| `model_type` | Why |", "|---|---|", *rows])

    agreeing = len(names("native")) + len(names("fallback"))
    method = (
        f"`make test-architectures` writes this page. It builds a tiny random model of each of the {len(outcomes)} "
        f"decoder architectures in transformers {transformers.__version__}, and serves it on the CPU in float32: "
        "batched, in chunks, from a warm prefix cache, and with prompts longer than its sliding windows. "
        f"{agreeing} give transformers' logprobs to within {TOLERANCE}, both with its KV cache and without, and none "
        "gives others."
    )
    PAGE.write_text(f"""# Architectures

{textwrap.fill(method, 120)}

Each is named by its `model_type`, and has its default options. A checkpoint with other options may still be refused, as
Falcon is with ALiBi. [Models and formats](models.md) has the vision models and encoders too, and says how
[the fallback](models.md#the-transformers-fallback) works.

## Native

{listed("native")}

## Through the fallback

{listed("fallback")}

## Refused

{table("refused")}

## Not built

transformers could not build a tiny model of these, or run it on token ids alone. So they were not compared.

{table("unbuildable")}
""")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--model-impl", default="auto")
    arguments, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    for name in arguments.model_types or sorted(DECODERS):
        outcomes[name] = outcome = try_architecture(name, model_impl=arguments.model_impl)
        print(f"{name}: {outcome.kind} {outcome.detail}", flush=True)
    kinds = [outcome.kind for outcome in outcomes.values()]
    print(", ".join(f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds))))
    if "disagrees" in kinds or "crashes" in kinds:
        sys.exit(1)
    if not sys.argv[1:]:
        write_page(outcomes)


if __name__ == "__main__":
    main()
