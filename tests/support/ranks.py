"""A model bound to a rank, without the scheduler or the sampler, for tests that need whole rows of logits."""

import math
from pathlib import Path

from nybble.backends.catalog import create_backend, find_device
from nybble.backends.protocol import Alone
from nybble.checkpoint.config import read_config
from nybble.checkpoint.reader import open_checkpoint
from nybble.core.settings import Settings
from nybble.core.step import Chunk
from nybble.models.families import build_model
from nybble.planning.planner import make_plan
from nybble.runner.batching import BatchBuffers
from nybble.runner.loading import bind


def plan_for(folder, devices=None, **options):
    """Returns the plan, the unbound model and the checkpoint."""
    settings = Settings(model=str(folder), **options)
    config = read_config(Path(folder), settings.hf_overrides)
    model = build_model(config, settings.media_limit)
    dummy = settings.load_format == "dummy"
    checkpoint = open_checkpoint(Path(folder), config, dummy=dummy, spellings=model.spellings)
    return make_plan(settings, model, checkpoint, devices or [find_device(settings)]), model, checkpoint


class Rank:
    def __init__(self, folder, *, rank=0, devices=None, communicator=None, **options):
        self.plan, self.model, checkpoint = plan_for(folder, devices, **options)
        self.share = self.plan.ranks[rank]
        self.backend = create_backend(self.share.device)
        bind(self.model, checkpoint, self.share, self.backend, communicator or Alone())

    def hidden(self, token_ids):
        size, tokens = self.plan.limits.block_size, len(token_ids)
        blocks = math.ceil(tokens / size)
        buffers = BatchBuffers(tokens=tokens, sequences=1, context_length=tokens, block_size=size)
        buffers.fill([Chunk(request_id=0, start=0, token_ids=token_ids, blocks=list(range(blocks)))])
        caches = [self.backend.allocate_cache(spec, blocks, size, self.plan.cache_dtype) for spec in self.share.caches]
        return self.model.model(buffers.batch, caches)

    def logits(self, token_ids):
        return self.model.lm_head(self.hidden(token_ids))


def mean_kl(logits, truth):
    """The mean KL divergence of `logits` from `truth`, over their rows."""
    found, expected = logits.log_softmax(1), truth.log_softmax(1)
    return float((expected.exp() * (expected - found)).sum(1).mean())
