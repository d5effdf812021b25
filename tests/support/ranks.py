"""A model bound to a rank, without the scheduler or the sampler, for tests that need whole rows of logits."""

import math
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch
from msgspec.structs import replace

from nybble.backends import host
from nybble.backends.registry import create_backend
from nybble.core.batch import NO_TOKEN
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.step import Chunk
from nybble.planning.devices import assign_devices
from nybble.planning.inventory import take_inventory
from nybble.planning.planner import make_plan
from nybble.runner.input_batch import InputBatch
from nybble.runner.kv_cache import allocate_kv_caches
from nybble.runner.model_loader import load_weights


def plan_for(folder, devices=None, **options):
    """Returns the plan, the unbound model and the checkpoint."""
    settings = Settings(model=str(folder), **options)
    inventory = take_inventory(settings, Path(folder), from_config=settings.load_format == "dummy")
    plan = make_plan(
        settings, inventory, devices or assign_devices(settings, [host.describe()] * settings.layout.ranks)
    )
    if plan.shortfall:
        raise StartupError(plan.shortfall.message)
    return plan, inventory.model, inventory.checkpoint


class Threads:
    """Stands in for the collectives, among ranks that are threads."""

    def __init__(self, layout):
        self.barriers = [threading.Barrier(layout.shards, timeout=60) for _ in range(layout.stages)]
        self.parts = defaultdict(dict)
        self.streams = {layout.place(rank)[1:]: SimpleQueue() for rank in range(layout.ranks)}


class ThreadCommunicator:
    def __init__(self, threads, place):
        self.threads, self.stage, self.shard = threads, place.stage, place.shard

    def everyones(self, x):
        parts, barrier = self.threads.parts[self.stage], self.threads.barriers[self.stage]
        parts[self.shard] = x
        barrier.wait()
        found = [parts[shard] for shard in sorted(parts)]
        barrier.wait()
        return found

    def all_reduce(self, x):
        return sum(self.everyones(x))

    def gather(self, part, width):
        return torch.cat(self.everyones(part), 1)

    def send_on(self, x):
        self.threads.streams[self.stage + 1, self.shard].put(x)

    def receive(self, into):
        into.copy_(self.threads.streams[self.stage, self.shard].get(timeout=60))


class Rank:
    def __init__(self, folder, *, rank=0, group=None, **options):
        self.plan, self.model, checkpoint = plan_for(folder, **options)
        self.share = self.plan.ranks[rank]
        self.backend = create_backend(self.share.device, self.plan.dtype)
        self.group = group or Threads(self.plan.layout)
        self.communicator = ThreadCommunicator(self.group, self.share.place)
        load_weights(self.model, checkpoint, self.plan, rank, self.backend, self.communicator)

    def hidden(self, token_ids, features=None):
        """`features` are the vision encoder's, with a row for each NO_TOKEN."""
        size, tokens, first = self.plan.limits.block_size, len(token_ids), self.share.layers[0]
        blocks, width = math.ceil(tokens / size), self.model.stream_width(first) if first else 0
        buffers = InputBatch(
            tokens=tokens,
            sequences=1,
            context_length=tokens,
            block_size=size,
            hidden_size=width,
            with_states=True,
            mm_shape=None if features is None else features.shape[1:],
        )
        chunk = Chunk(request_id=0, start=0, token_ids=token_ids, blocks=list(range(blocks)), state_writes={tokens: 0})
        buffers.fill([chunk])
        if features is not None:
            buffers.batch.mm_embeddings[buffers.batch.token_ids == NO_TOKEN] = features
        if width:
            self.communicator.receive(buffers.batch.hidden_states)
        limits = replace(self.plan.limits, num_kv_blocks=blocks, window_blocks={}, state_slots=1)
        kv_caches = allocate_kv_caches(self.backend, self.share, limits, self.plan.kv_cache_dtype)
        return self.model.model(buffers.batch, kv_caches, self.share.layers)

    def logits(self, token_ids):
        hidden = self.hidden(token_ids)
        if self.share.place.stage + 1 < self.plan.layout.stages:
            return self.communicator.send_on(hidden)
        return self.model.lm_head(hidden)


def split_logits(folder, token_ids, **options):
    """Runs one replica with a thread for each rank. Returns its logits, and the ranks."""
    first = Rank(folder, **options)
    others = range(1, first.plan.layout.ranks)
    ranks = [first, *(Rank(folder, rank=rank, group=first.group, **options) for rank in others)]
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(lambda rank: rank.logits(token_ids), ranks))[first.plan.layout.leader(0)], ranks


def specs_by_name(rank_plan):
    return {name: shard.spec for shard in rank_plan.weights for name in shard.names}


def divergences(logits, truth):
    """The KL divergence of each row of `logits` from that of `truth`."""
    found, expected = logits.log_softmax(1), truth.log_softmax(1)
    return (expected.exp() * (expected - found)).sum(1)


def mean_kl(logits, truth):
    return float(divergences(logits, truth).mean())


def median_kl(logits, truth):
    """Rounding flips a few routers' choices, which the mean would not forgive."""
    return float(divergences(logits, truth).median())
