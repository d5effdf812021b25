"""Sends one round of a workload to a server, and notes when each chunk of each answer arrives."""

import base64
import io
import random
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import httpx
from PIL import Image

from nybble.bench.workloads import Stream, Workload
from nybble.client import Endpoint, StreamEvent
from nybble.core.errors import NybbleError

_REMEDIES = {
    400: "The workload must fit the model's context, and --token-ids its vocabulary.",
    404: "Check the URL and --model.",
}
_BLOTCHES = 32  # On each side of an image. Pure noise would make a JPEG far larger than a photo's.


class RandomPrompt(NamedTuple):
    route: str
    fields: dict[str, Any]
    tokens: int  # The fewest that the server may count.


def draw_prompt(workload: Workload, token_ids: range) -> RandomPrompt:
    """Makes a prompt that is new each time, so that no cache helps."""
    if not workload.image_size:
        tokens = workload.input_len
        return RandomPrompt(
            "/v1/completions", {"prompt": random.choices(token_ids, k=tokens), **workload.sampling}, tokens
        )
    image, file = Image.frombytes("RGB", (_BLOTCHES,) * 2, random.randbytes(3 * _BLOTCHES**2)), io.BytesIO()
    image.resize(workload.image_size).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this picture?"}]
    messages = [{"role": "user", "content": content}]
    return RandomPrompt("/v1/chat/completions", {"messages": messages, **workload.sampling}, 1)


class MeasuredServer(Endpoint):
    """A server whose answers are timed."""

    def __init__(self, http: httpx.Client, url: str, model: str | None) -> None:
        super().__init__(http, url, model, _REMEDIES)

    def complete(self, prompt: RandomPrompt, output_len: int) -> Stream:
        sent = time.perf_counter()
        with self._timed_events(prompt, output_len) as events:
            stream = read_stream(sent, events)
            if stream.prompt_tokens < prompt.tokens or stream.output_tokens != output_len:
                raise NybbleError(
                    f"asked for {prompt.tokens} tokens in and {output_len} out, but the server counted "
                    f"{stream.prompt_tokens} and {stream.output_tokens}. "
                    "It must honour ignore_eos, and have context enough for both."
                )
        return stream

    def follow(self, prompt: RandomPrompt, output_len: int) -> Generator[float, None, None]:
        """Yields the time of each chunk of output as it comes. Closing this hangs up."""
        with self._timed_events(prompt, output_len) as events:
            yield from (now for now, event in events if _has_token(event))

    @contextmanager
    def _timed_events(self, prompt: RandomPrompt, output_len: int) -> Iterator[Iterator[tuple[float, StreamEvent]]]:
        """Sends a prompt, and gives each event with its time of arrival."""
        fields = {**prompt.fields, "max_tokens": output_len, "stream_options": {"include_usage": True}}
        with self.stream(prompt.route, fields) as events:
            yield ((time.perf_counter(), event) for event in events)


def run_round(server: MeasuredServer, workload: Workload, token_ids: range) -> list[Stream]:
    if workload.bystander:
        return _run_beside(server, workload, workload.bystander, token_ids)
    prompts = [draw_prompt(workload, token_ids) for _ in range(workload.num_prompts)]
    # Unlike ThreadPoolExecutor, this pool does not wait for the other streams after a failure or Ctrl-C.
    with ThreadPool(workload.concurrency) as pool:
        return list(pool.imap_unordered(lambda prompt: server.complete(prompt, workload.output_len), prompts))


def _run_beside(server: MeasuredServer, workload: Workload, bystander: Workload, token_ids: range) -> list[Stream]:
    """Returns the workload's stream, and the bystander's up to its first token after that one's end."""
    prompt, its_prompt = draw_prompt(workload, token_ids), draw_prompt(bystander, token_ids)
    sent, arrivals, answer = time.perf_counter(), [], None
    with closing(server.follow(its_prompt, bystander.output_len)) as flow, ThreadPool(1) as pool:
        for now in flow:
            arrivals.append(now)
            answer = answer or pool.apply_async(server.complete, (prompt, workload.output_len))
            if answer.ready() and now > answer.get().finished:
                return [answer.get(), Stream(sent, arrivals, now, its_prompt.tokens, len(arrivals))]
    raise NybbleError(
        f"{server.url}: a stream of {bystander.output_len} tokens ended before the long prompt was answered, so it "
        "shows no gap. The server must honour ignore_eos, and run two requests at once."
    )


def read_stream(sent: float, events: Iterable[tuple[float, StreamEvent]]) -> Stream:
    arrivals = []
    finished = usage = None
    for now, event in events:
        usage = event.usage or usage
        if event.choices:
            finished = now
        if _has_token(event):
            arrivals.append(now)
    if finished is None:
        raise NybbleError("the answer held no streamed completion.")
    if usage is None:
        raise NybbleError("the stream ended without token counts. The server must honour stream_options.include_usage.")
    return Stream(sent, arrivals or [finished], finished, usage.prompt_tokens, usage.completion_tokens)


def _has_token(event: StreamEvent) -> bool:
    """Whether an event carries output. Some hold only the role, or only the finish reason."""
    if not event.choices:
        return False
    choice = event.choices[0]
    return bool(choice.delta.content if choice.delta else choice.text or not choice.finish_reason)
