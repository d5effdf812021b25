"""What speculative decoding gains and costs: `python -m benchmarks.speculation [MODEL]`.

Two engines, with drafts and without, take turns at each task, so that a machine that drifts slows both alike. Only
decoding is timed. A ratio is the median over the rounds, and the two engines' tokens must be the same.

With --verification, it gives instead the time of a step that verifies three right draft tokens, over a plain step's.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from nybble.checkpoint.files import locate
from nybble.compat.options import make_settings
from nybble.core.messages import Request, Sampling
from nybble.core.settings import Settings
from nybble.core.step import Chunk, Step
from nybble.executor.ipc import WorkerContext
from nybble.executor.local import LocalEngine
from nybble.executor.start import load_model

CODE = '''def summarize_orders(orders, minimum):
    """Return the total and the average price of the large orders."""
    total = 0
    count = 0
    for order in orders:
        if order["quantity"] < minimum:
            continue
        price = order["quantity"] * order["unit_price"]
        if order["customer"]["is_member"]:
            price = price * 0.9
        total += price
        count += 1
    if count == 0:
        raise ValueError("there are no orders of that size")
    return {"total": total, "average": total / count, "count": count}'''
LETTER = (
    "Dear Ms. Alvarez, thank you for your letter of the third of March. We have looked into the delay of your order, "
    "and found that the parcel was sent to our old warehouse by mistake. It has now been forwarded, and should recieve "
    "its final inspection on Tuesday. We will refund the cost of shipping, and add a voucher for your next purchase. "
    "If the parcel has not arrived by the end of the week, please call our office, and ask for the customer service "
    "team. We are sorry for the trouble, and hope to serve you again soon."
)
CHATS = {
    "Rename a function": f"Rename this function to order_report. Reply with the whole code.\n\n```python\n{CODE}\n```",
    "Correct a letter": f"Correct the spelling mistakes in this text, and change nothing else.\n\n{LETTER}",
    "Quote a letter": f"Repeat the following text word for word.\n\n{LETTER}",
    "Write a story": "Write a short story about a lighthouse keeper.",
}
OUTPUT_TOKENS = 128
CROWD = 16
VERIFIED_TOKENS, CONTEXT, PAIRS_PER_ROUND = 3, 512, 8


class Run(NamedTuple):
    rate: float
    tokens: dict[int, list[int]]
    drafted: int
    accepted: int


def make_tasks(model: str, seed: int) -> dict[str, list[Request]]:
    tokenizer, chance = AutoTokenizer.from_pretrained(model), random.Random(seed)

    def chat(text: str) -> list[Request]:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        sampling = Sampling(max_tokens=OUTPUT_TOKENS, end_token_ids=[tokenizer.eos_token_id])
        return [Request(id=0, prompt=list(prompt["input_ids"]), sampling=sampling)]

    def noise(streams: int, max_tokens: int) -> list[Request]:
        """Hot enough that the reply is as random as the prompt, and falls into no loop."""
        return [
            Request(
                id=number,
                prompt=chance.choices(range(1000, 30000), k=32),
                sampling=Sampling(max_tokens=max_tokens, temperature=5, top_k=20, seed=chance.getrandbits(32)),
            )
            for number in range(streams)
        ]

    tasks = {name: chat(text) for name, text in CHATS.items()}
    return tasks | {"Random text": noise(1, OUTPUT_TOKENS), f"Random text, {CROWD} streams": noise(CROWD, 24)}


def race(engines: list[LocalEngine], requests: list[Request], clock: Callable[[], float]) -> list[Run]:
    runs = []
    for engine in engines:
        before = engine.step().stats
        tokens: dict[int, list[int]] = {request.id: [] for request in requests}
        engine.send(requests)
        start, untimed = 0.0, 0
        while engine.busy:
            report = engine.step()
            for output in report.outputs:
                tokens[output.request_id] += output.token_ids
            if not untimed and all(tokens.values()):
                start, untimed = clock(), sum(map(len, tokens.values()))
        rate, load = (sum(map(len, tokens.values())) - untimed) / (clock() - start), report.stats
        runs.append(
            Run(
                rate, tokens, load.drafted_tokens - before.drafted_tokens, load.accepted_tokens - before.accepted_tokens
            )
        )
    return runs


def verification_costs(settings: Settings, pairs: int, clock: Callable[[], float]) -> list[float]:
    """Times the two kinds of step in turns, at one position, with the LM head and sampling. Returns their ratios."""
    model = load_model(settings, locate(settings.model), WorkerContext())
    limits, prompt = model.plan.limits, random.Random(0).choices(range(model.plan.vocabulary_size), k=CONTEXT)
    blocks = list(range((CONTEXT + VERIFIED_TOKENS) // limits.block_size + 1))
    tables = {"blocks": blocks, "window_blocks": dict.fromkeys(limits.window_blocks, blocks)}

    def decode(token_ids: list[int]) -> tuple[list[int], float]:
        """Any recurrent state is read from the prompt's slot, and stored after each token, as the scheduler asks."""
        writes = {CONTEXT + count: min(count, limits.state_slots - 1) for count in range(1, len(token_ids) + 1)}
        fields = {"state_read": 0, "state_writes": writes, "samples": True, "drafted": len(token_ids) - 1}
        step, began = Step([Chunk(request_id=0, start=CONTEXT, token_ids=token_ids, **tables, **fields)]), clock()
        [result] = model.runner.launch(step)()
        return result.token_ids, clock() - began

    with model.backend.stepping():
        request = Request(id=0, prompt=prompt, sampling=Sampling(max_tokens=1))
        prefill = Chunk(request_id=0, start=0, token_ids=prompt, state_writes={CONTEXT: 0}, samples=True, **tables)
        first = right = model.runner.launch(Step([prefill], [request]))()[0].token_ids
        for _ in range(VERIFIED_TOKENS):
            right = first + decode(right)[0]
        return [decode(right)[1] / decode(first)[1] for _ in range(pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int4", help="none leaves the checkpoint as it is")
    parser.add_argument("--speculative-config", type=json.loads, default={"method": "ngram"})
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=120, help="no round begins that would end after this")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a machine that is busy")
    parser.add_argument("--verification", action="store_true", help="time the verification of three draft tokens")
    parser.add_argument("--load-format", default="auto", help="dummy is enough for --verification")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    options: dict[str, Any] = {"model": given.model, "max_model_len": 1024, "threads": 1 if given.cpu_time else None}
    options["quantization"] = None if given.quantization == "none" else given.quantization
    options["load_format"] = given.load_format
    if given.verification:
        settings = make_settings(
            options | {"speculative_config": {"method": "none"}, "max_num_batched_tokens": CONTEXT}
        )
        ratios = verification_costs(settings, PAIRS_PER_ROUND * given.rounds, clock)
        low, middle, high = statistics.quantiles(ratios)
        print(f"Verifying three draft tokens takes {middle:.2f} plain steps (quartiles {low:.2f} and {high:.2f})")
        return
    configs = {"method": "none"}, given.speculative_config
    engines = [LocalEngine(make_settings(options | {"speculative_config": x}), locate(given.model)) for x in configs]
    found: dict[str, list[list[Run]]] = {}
    start = time.monotonic()
    for number in range(given.rounds):
        order = -1 if number % 2 else 1
        for name, requests in make_tasks(given.model, number).items():
            plain, drafting = race(engines[::order], requests, clock)[::order]
            if plain.tokens != drafting.tokens:
                print(f"Drafts changed the tokens of: {name}")
            found.setdefault(name, []).append([plain, drafting])
        if (time.monotonic() - start) * (number + 2) / (number + 1) > given.seconds:
            break
    print(f"Rounds: {number + 1}\n\n| Task | Tokens a second | With drafts | Ratio | Drafted tokens accepted |")
    print("|---" * 5 + "|")
    for name, rounds in found.items():
        rates = [statistics.median(run.rate for run in runs) for runs in zip(*rounds, strict=True)]
        ratio = statistics.median(drafting.rate / plain.rate for plain, drafting in rounds)
        drafted, accepted = sum(each.drafted for _, each in rounds), sum(each.accepted for _, each in rounds)
        print(f"| {name} | {rates[0]:,.1f} | {rates[1]:,.1f} | {ratio:.2f} | {accepted:,} of {drafted:,} |")


if __name__ == "__main__":
    main()
