"""For serving real models on PyTorch's meta device, where tensors have shapes and no values."""

import json
import random
import weakref

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.cuda.lone_rank import CONFIGS
from nybble.backends.memory import HostMemory
from nybble.core.messages import Request, Sampling
from nybble.runner.model_runner import dummy_mm_item

SAMPLINGS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "logprobs": 3},
    {"prompt_logprobs": 1, "logit_bias": {5: 1.0}, "allowed_token_ids": [0, 5], "min_tokens": 2, "end_token_ids": [5]},
    {"bad_words": [[0, 1], [2]]},
]


class MetaMemory(HostMemory):
    device = torch.device("meta")
    waits = 0

    def upload(self, x):
        assert x.is_cpu
        with _disable_current_modes():
            return torch.empty(x.shape, dtype=x.dtype, device=self.device)

    def download(self, x):
        assert x.is_meta

        def wait():
            self.waits += 1
            return torch.zeros(x.shape, dtype=x.dtype)

        return wait

    def reserve(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=self.device)


class NoCrossing(TorchDispatchMode):
    """A plain copy between host and GPU makes the host wait."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        tensors = [x for x in tree_leaves([arguments, keywords, result]) if isinstance(x, torch.Tensor) and x.dim()]
        assert len({x.device for x in tensors}) <= 1, f"{function} crosses between host and accelerator"
        return result


class Peak(TorchDispatchMode):
    """The most bytes that the tensors which were made on the GPU held at once."""

    held = most = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for storage in storages(result) - storages([arguments, keywords]):
            self.count(storage.nbytes())
            weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, size):
        self.held += size
        self.most = max(self.most, self.held)


def storages(tree):
    return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta}


def shallow(name, folder):
    """A layer of each kind has all the shapes."""
    config = json.loads((CONFIGS / name / "config.json").read_text())
    kinds = {"first_k_dense_replace": 1, "full_attention_interval": 2, "hybrid_override_pattern": "M*E"}
    config |= {key: value for key, value in kinds.items() if key in config}
    config["num_hidden_layers"] = 3 if "hybrid_override_pattern" in config else 2
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def serve_within_the_plan(rank):
    with NoCrossing(), Peak() as peak:
        serve_a_little_of_everything(rank)
    own = rank.plan.ranks[0]
    planned = own.step_bytes + own.encoder_bytes
    assert 0 < peak.most <= planned, f"steps took {peak.most:,} bytes, and the plan has {planned:,}"
    return peak.most / planned


def serve_a_little_of_everything(rank):
    chance, limits, engine = random.Random(0), rank.plan.limits, rank.engine
    lengths = [1, 2, 3, 17, 40, 100, 200, 300, 515, 1001, limits.max_num_batched_tokens + 1]
    waves = [[length] for length in lengths] + [[chance.randrange(1, 9) for _ in range(n)] for n in (2, 7, 33, 70, 256)]
    for wave in waves:
        for number, length in enumerate(wave):
            prompt = [chance.randrange(100) for _ in range(min(length, limits.context_length - 4))]
            images = []
            if rank.plan.vision and len(wave) == 1:
                tokens = min(len(prompt), limits.mm_item_tokens)
                images = [replace(dummy_mm_item(rank.plan.vision, tokens), key=chance.randbytes(8))]
            sampling = Sampling(max_tokens=3, **chance.choice(SAMPLINGS))
            engine.accept(Request(id=number, prompt=prompt, sampling=sampling, mm_items=images))
        while engine.busy:
            assert not any(output.fault for output in engine.step().outputs)
