"""Embeds the same texts with Nybble and its peers in turn, in floats and in int8, and prints the median ratios.

    pip install onnxruntime
    python -m benchmarks.embeddings

Each engine goes from texts to normalized vectors. Nybble runs as `LLM`, and as a server that is asked for base64, as
OpenAI's client asks. The peers run in this process: ONNX Runtime if it is installed, and transformers. The model must
be one that pools by the mean.
"""

import argparse
import base64
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from benchmarks.peers import usage
from benchmarks.servers import serving
from nybble import LLM
from nybble.backends import host
from nybble.client import connect

PASSAGES, QUERIES, QUERY_WORDS = 256, 64, 8
LONGEST = 256  # In tokens.
ONNX_FILES = {"float": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
PAUSE_SECONDS = 0.2  # For the idle threads of the engine before to stop spinning.

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def paragraphs(count: int = 64) -> list[str]:
    """The prose of Python's help topics, taken at even steps through it."""
    blocks = re.split(r"\n\s*\n", "\n\n".join(topics[name] for name in sorted(topics)))
    prose = list(dict.fromkeys(" ".join(each.split()) for each in blocks if each[:1].isalpha() and len(each) > 150))
    return prose[:: len(prose) // count][:count]


class Peer(ABC):
    """An engine that pads its batches, and so gets the texts sorted by length."""

    batch_size: int

    def __init__(self, name: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)

    @abstractmethod
    def hidden_states(self, batch: Mapping[str, NDArray[np.int64]]) -> Vectors: ...

    def embed(self, texts: list[str]) -> Vectors:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), self.batch_size):
            part = [texts[index] for index in order[start : start + self.batch_size]]
            batch = self.tokenizer(part, padding=True, truncation=True, max_length=LONGEST, return_tensors="np")
            sums.append((batch.attention_mask[:, None].astype(np.float32) @ self.hidden_states(batch))[:, 0])
        vectors = np.concatenate(sums)[order.argsort()]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Transformers(Peer):
    batch_size = 32  # As sentence-transformers has it.

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._model = AutoModel.from_pretrained(name)

    @torch.inference_mode()
    def hidden_states(self, batch: Mapping[str, NDArray[np.int64]]) -> Vectors:
        return self._model(**{name: torch.from_numpy(x) for name, x in batch.items()}).last_hidden_state.numpy()


class OnnxRuntime(Peer):
    batch_size = 8

    def __init__(self, name: str, file: str, threads: int) -> None:
        import onnxruntime

        super().__init__(name)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def hidden_states(self, batch: Mapping[str, NDArray[np.int64]]) -> Vectors:
        return self._session.run(None, {name: batch[name] for name in self._inputs})[0]


def with_llm(llm: LLM, texts: list[str]) -> Vectors:
    outputs = llm.embed(texts, truncate_prompt_tokens=LONGEST, use_tqdm=False)
    return np.array([each.outputs.embedding for each in outputs], np.float32)


def with_server(http: httpx.Client, url: str, texts: list[str]) -> Vectors:
    body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": LONGEST}
    entries = http.post(f"{url}/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in entries])


def compare(
    ours: dict[str, Embed], peers: dict[str, Embed], calls: list[list[str]], rounds: int, clock: Callable[[], float]
) -> None:
    """Prints each engine's rate, and Nybble's ratio to each peer. A ratio is the median of those of the rounds."""
    engines = ours | peers
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    vectors = {name: np.concatenate(list(map(embed, calls))) for name, embed in engines.items()}  # It warms them up.
    for number in range(rounds):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            start = clock()
            for texts in calls:
                engines[name](texts)
            seconds[name].append(clock() - start)
    for name in engines:
        print(f"  {name}: {len(vectors[name]) / statistics.median(seconds[name]):,.1f} texts a second")
        for peer in peers if name in ours else ():
            ratios = [theirs / own for theirs, own in zip(seconds[peer], seconds[name], strict=True)]
            cosine = (vectors[name] * vectors[peer]).sum(1).min()
            print(
                f"    {statistics.median(ratios):.2f} times {peer}'s rate ({min(ratios):.2f} to {max(ratios):.2f});",
                f"lowest cosine {cosine:.6f}",
                flush=True,
            )


def run(precision: str, arguments: argparse.Namespace) -> None:
    name, threads = arguments.model, arguments.threads
    options = {"threads": threads} | ({} if precision == "float" else {"quantization": precision})
    with ExitStack() as stack:
        server, url = stack.enter_context(serving(name, *(f"--{key}={value}" for key, value in options.items())))
        ours: dict[str, Embed] = {
            "Nybble, LLM": partial(with_llm, stack.enter_context(LLM(name, **options))),
            "Nybble, HTTP": partial(with_server, stack.enter_context(connect(None)), url),
        }
        peers: dict[str, Embed] = {}
        if find_spec("onnxruntime"):
            file = hf_hub_download(arguments.onnx, ONNX_FILES[precision])
            peers["ONNX Runtime"] = OnnxRuntime(name, file, threads).embed
        if precision == "float" and not arguments.no_transformers:
            peers["transformers"] = Transformers(name).embed
        torch.set_num_threads(threads)

        def clock() -> float:
            return time.process_time() + usage.processor_seconds(server) if arguments.cpu_time else time.perf_counter()

        passages = paragraphs(PASSAGES)
        queries = [[" ".join(each.split()[:QUERY_WORDS])] for each in paragraphs(QUERIES)]
        for title, calls in (f"{PASSAGES} paragraphs in one call", [passages]), ("one short query a call", queries):
            print(f"{precision}, {title}", flush=True)
            compare(ours, peers, calls, arguments.rounds, clock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the hub name of the same model for ONNX Runtime")
    add("--precision", nargs="+", choices=ONNX_FILES, default=list(ONNX_FILES))
    add("--rounds", type=int, default=9)
    add("--threads", type=int, default=host.describe().cores, help="for each engine (default: one for each core)")
    add("--no-transformers", action="store_true", help="leave out the slowest peer")
    add("--cpu-time", action="store_true", help="count CPU time, the server's included, for a busy machine")
    arguments = parser.parse_args()
    if not find_spec("onnxruntime"):
        print("ONNX Runtime is left out. To compare with it, run `pip install onnxruntime`.")
    for precision in arguments.precision:
        run(precision, arguments)


if __name__ == "__main__":
    main()
