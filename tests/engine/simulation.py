"""A stand-in for the runner that really keeps a paged cache, and the answers that it should lead to."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from nybble.core.adapters import NO_ADAPTER, LoraWeights
from nybble.core.messages import Adapter, Fault, Request, Sampling, TokenLogprobs
from nybble.core.multimodal import MultiModalItem
from nybble.core.plan import DraftLimits, Limits
from nybble.core.step import NO_SLOT, PLACEHOLDER_TOKEN, ChunkResult
from nybble.engine.engine import Engine

VOCABULARY = 12
IMAGE = 1000
UNWRITTEN = object()
LOOPS, MOSTLY_LOOPS = 100, 101  # Seeds whose answers repeat themselves.


def make_limits(**changes):
    defaults = {
        "context_length": 256,
        "block_size": 4,
        "num_kv_blocks": 256,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
    }
    return Limits(**defaults | {"encoder_budget": 8, "encoder_cache_tokens": 32} | changes)


def make_drafting(**changes):
    defaults = {
        "most_tokens": 6,
        "most_streams": 15,
        "max_num_batched_tokens": 16,
        "usual_cost": 0.2,
        "match_lengths": (1, 32),
    }
    return DraftLimits(**defaults | {"context_length": 256, "vocabulary_size": VOCABULARY} | changes)


def make_model_drafting(**changes):
    return make_drafting(**{"drafter_tokens": 6, "match_lengths": (0, 0)} | changes)


def find_images(prompt):
    """Each run of one id from IMAGE on is an image, with that id as its content."""
    start = 0
    for content, run in itertools.groupby(prompt):
        stop = start + len(list(run))
        if content >= IMAGE:
            unused = {"shape": (0, 0, 0), "pixels": b"", "mean": (0, 0, 0), "deviation": (1, 1, 1)}
            yield MultiModalItem(key=bytes([content - IMAGE, stop - start]), start=start, stop=stop, **unused)
        start = stop


def make_adapter(name):
    return Adapter(name, name.encode(), {"matrix": LoraWeights(1, bytearray(4), bytearray(4))})


def make_request(request_id, prompt, max_tokens=4, *, output=(), priority=0, cache_salt="", adapter=None, **sampling):
    return Request(
        id=request_id,
        prompt=[min(token, IMAGE) for token in prompt],
        mm_items=list(find_images(prompt)),
        sampling=Sampling(max_tokens=max_tokens, **sampling),
        output=list(output),
        priority=priority,
        cache_salt=cache_salt,
        adapter=adapter,
    )


def digest(request, context, token):
    """What the model caches for `token`. It depends on salt and adapter, so that a mix-up changes an answer."""
    at = len(context)
    features = [(*each.key, at - each.start) for each in request.mm_items if each.start <= at < each.stop]
    adapter = tuple(request.adapter.key) if request.adapter else ()
    return hash((tuple(request.cache_salt.encode()), adapter, tuple(context), token, *features))


def shown(request, start, stop):
    return [mm_item for mm_item in request.mm_items if mm_item.start < stop and mm_item.stop > start]


def choose(request, context):
    seed, chance = request.sampling.seed, hash((tuple(context), request.sampling.seed))
    return len(context) % VOCABULARY if seed == LOOPS or (seed == MOSTLY_LOOPS and chance % 7) else chance % VOCABULARY


def score(context, token):
    return TokenLogprobs(float(hash((tuple(context), token)) % 9973), len(context), [], [])


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: str | None = None


def answer_alone(request):
    """What a request should get, worked out with no scheduler and no blocks."""
    sampling, answer, context = request.sampling, Answer(), []
    for token in request.prompt + request.output:
        if context and sampling.prompt_logprobs is not None and not request.output:
            answer.prompt_logprobs.append(score(context, token))
        context.append(digest(request, context, token))
    stops = sampling.stop_token_ids + ([] if sampling.ignore_eos else sampling.end_token_ids)
    answer.finish = "length"
    for _ in range(sampling.max_tokens - len(request.output)):
        token = choose(request, context)
        answer.token_ids.append(token)
        if sampling.logprobs is not None:
            answer.logprobs.append(score(context, token))
        if token in stops:
            answer.finish = "stop"
            break
        context.append(digest(request, context, token))
    return answer


class Cache:
    """What a paged cache holds. Reading a slot that was never written fails."""

    def __init__(self, limits, window=None):
        self._size = limits.block_size
        self._blocks = {block: [UNWRITTEN] * self._size for block in range(limits.blocks_in(window))}

    def read(self, blocks, length):
        contents = list(itertools.chain.from_iterable(map(self._blocks.__getitem__, blocks)))[:length]
        assert len(contents) == length and UNWRITTEN not in contents
        return contents

    def write(self, blocks, position, value):
        self._blocks[blocks[position // self._size]][position % self._size] = value


class SimulatedRunner:
    """Computes a step only when it is collected, and checks the executor's contract on the way."""

    def __init__(self, limits, depth, draft_model=None):
        self.limits = limits
        self.draft_model = draft_model
        self.depth = depth
        self.faulty_positions = {}  # By request id.
        self.poison = None  # A token that brings a fault about.
        self.seconds = 0.0
        self.cost = lambda tokens: 0.01 + tokens / 1000
        self.steps = []
        self.queue = deque()
        self.requests = {}
        self._tokens = {}
        self._cache = Cache(limits)
        self._windows = {window: Cache(limits, window) for window in limits.window_blocks}
        self._states = dict.fromkeys(range(limits.state_slots), UNWRITTEN) | {NO_SLOT: ()}
        self._features = {}
        self._adapters = {NO_ADAPTER: None}

    def submit(self, step):
        assert len(self.queue) < self.depth
        assert step.chunks or step.released or step.admitted
        assert (
            sum(len(each.token_ids) + bool(each.lookahead) for each in step.chunks)
            <= self.limits.max_num_batched_tokens
        )
        assert len({chunk.request_id for chunk in step.chunks}) == len(step.chunks)
        self.queue.append(step)
        self.steps.append(step)
        for chunk in step.chunks:
            self._check_writes_are_private(chunk)

    def collect(self):
        step = self.queue.popleft()
        for request_id in step.released:
            del self.requests[request_id]
        for request in step.admitted:
            assert request.id not in self.requests
            self.requests[request.id] = request
            self._tokens[request.id] = request.prompt + request.output
        assert len(self.requests) <= self.limits.max_num_seqs
        assert all(0 <= slot < self.limits.adapter_slots and each.updates for slot, each in step.adapters.items())
        self._adapters |= step.adapters
        for key in step.evicted:
            del self._features[key]
        assert self._features.keys().isdisjoint(mm_item.key for mm_item in step.encoded)
        self._features |= {mm_item.key: mm_item.tokens for mm_item in step.encoded}
        assert sum(self._features.values()) <= self.limits.encoder_cache_tokens
        assert len(step.encoded) < 2 or sum(each.tokens for each in step.encoded) <= self.limits.encoder_budget
        self.seconds += self.cost(sum(len(chunk.token_ids) for chunk in step.chunks))
        return [self._compute(chunk) for chunk in step.chunks]

    def _check_writes_are_private(self, chunk):
        """Catches a block that is freed or published before its step returns, which running in order would hide."""
        for other in (other for step in self.queue for other in step.chunks if other.request_id != chunk.request_id):
            for one, another in (chunk, other), (other, chunk):
                assert self._written(one, one.blocks).isdisjoint(another.blocks)
                assert set(one.state_writes.values()).isdisjoint([another.state_read, *another.state_writes.values()])
                for window, blocks in one.window_blocks.items():
                    seen = another.window_blocks[window][max(0, another.start - window + 1) // self.limits.block_size :]
                    assert self._written(one, blocks).isdisjoint(seen)

    def _written(self, chunk, blocks):
        return set(blocks[chunk.start // self.limits.block_size :])

    def _follow_other_groups(self, chunk, context):
        """Each window and the recurrent state must hold just what full attention holds, in `context`."""
        for window, cache in self._windows.items():
            blocks, first = chunk.window_blocks[window], max(0, chunk.start - window + 1)
            held = cache.read(blocks, chunk.start)
            assert len(blocks) == len(chunk.blocks) and held[first:] == context[first : chunk.start]
            assert set(held) <= set(context), "an entry behind the window is of another sequence"
            for position in range(chunk.start, chunk.stop):
                cache.write(blocks, position, context[position])
        if self.limits.state_slots:
            assert self._states[chunk.state_read] == tuple(context[: chunk.start])
            assert len(set(chunk.state_writes.values())) == len(chunk.state_writes)
            for length, slot in chunk.state_writes.items():
                assert chunk.start < length <= chunk.stop and 0 <= slot < self.limits.state_slots
                self._states[slot] = tuple(context[:length])

    def _compute(self, chunk):
        request, tokens = self.requests[chunk.request_id], self._tokens[chunk.request_id]
        request = replace(request, adapter=self._adapters[chunk.adapter_slot])
        stop, draft = chunk.stop - chunk.drafted, chunk.draft
        assert chunk.stop < len(request.prompt) + max(1, request.sampling.max_tokens) + (not chunk.samples)
        if chunk.token_ids == [PLACEHOLDER_TOKEN]:
            assert self.limits.async_scheduling and not request.sampling.needs_history and stop == len(tokens)
            chunk = replace(chunk, token_ids=tokens[-1:])
        assert chunk.token_ids and chunk.token_ids == tokens[chunk.start : stop] + draft
        assert chunk.samples == (stop == len(tokens) and request.sampling.max_tokens > 0)
        assert self.limits.chunked_prefill or stop == len(tokens) or request.mm_items
        assert all(mm_item.key in self._features for mm_item in shown(request, chunk.start, stop))
        if self.limits.whole_images:
            assert all(mm_item.stop <= stop for mm_item in shown(request, chunk.start, stop)), "an image is cut"
        assert chunk.scored == (0, 0) or chunk.start <= chunk.scored[0] < chunk.scored[1] <= stop

        is_faulty = chunk.start <= self.faulty_positions.get(request.id, -1) < chunk.stop or self.poison in draft
        context = self._cache.read(chunk.blocks, chunk.start)
        for token in chunk.token_ids:
            context.append(None if is_faulty else digest(request, context, token))
            self._cache.write(chunk.blocks, len(context) - 1, context[-1])
        self._follow_other_groups(chunk, context)
        if is_faulty:
            tokens += [0] * chunk.samples  # A step that was run ahead still gets some token.
            return ChunkResult(fault=Fault("simulated"))

        scores = [score(context[: position + 1], request.prompt[position + 1]) for position in range(*chunk.scored)]
        if not chunk.samples:
            return ChunkResult(prompt_logprobs=scores)
        drawn, logprobs = [], []
        while drawn == draft[: len(drawn)]:
            seen = context[: stop + len(drawn)]
            drawn.append(choose(request, seen))
            logprobs += [] if request.sampling.logprobs is None else [score(seen, drawn[-1])]
        tokens += drawn
        proposal = self._propose(chunk, tokens) if chunk.lookahead else {}
        return ChunkResult(token_ids=drawn, logprobs=logprobs, prompt_logprobs=scores, **proposal)

    def _propose(self, chunk, tokens):
        """Spoils all the room that the drafter was lent, so that any other use of it shows."""
        count, blocks, slot = chunk.lookahead
        assert blocks[: len(chunk.blocks)] == chunk.blocks and chunk.stop + count <= self.limits.drafting.context_length
        for position in range(len(tokens) - 1, chunk.stop + count):
            self._cache.write(blocks, position, UNWRITTEN)
        assert (slot != NO_SLOT) == self.limits.drafting.has_states
        if slot != NO_SLOT:
            self._states[slot] = UNWRITTEN
        proposal = self.draft_model.propose(tokens, count)
        self.seconds += proposal["draft_seconds"]
        return proposal


class SimulatedDraftModel:
    """Guesses what the main model would draw for a plain request with that seed. It has the main one's blocks."""

    def __init__(self, seed, seconds_per_token=0.0):
        self._like, self._seconds_per_token = make_request(0, [], seed=seed), seconds_per_token

    def propose(self, tokens, count):
        context, draft = [], []
        for token in tokens:
            context.append(digest(self._like, context, token))
        for _ in range(count):
            draft.append(choose(self._like, context))
            context.append(digest(self._like, context, draft[-1]))
        return {"next_draft": draft, "draft_seconds": count * self._seconds_per_token}


class Simulation:
    """An engine on a simulated runner, with all that it has reported."""

    def __init__(self, depth=1, draft_model=None, **limits):
        self.limits = make_limits(stages=depth, **limits)
        self.runner = SimulatedRunner(self.limits, self.limits.steps_in_flight, draft_model)
        self.engine = Engine(self.limits, self.runner, lambda: self.runner.seconds)
        self.outputs = {}
        self.stats = None

    def accept(self, *commands):
        for command in commands:
            self.engine.accept(command)

    def step(self, times=1):
        for _ in range(times):
            report = self.engine.step()
            self.stats = report.stats
            for output in report.outputs:
                earlier = self.outputs.setdefault(output.request_id, [])
                assert not earlier or earlier[-1].finish is None
                assert not earlier or not (output.prompt_logprobs or output.cached_tokens or output.queued_seconds)
                earlier.append(output)

    def run(self, *commands):
        """Steps until the engine is idle, and checks that nothing is left behind."""
        self.accept(*commands)
        for _ in range(20_000):
            if not self.engine.busy:
                break
            self.step()
        assert not self.engine.busy
        assert not self.runner.requests and not self.runner.queue
        self.step()
        assert (self.stats.running, self.stats.waiting, self.stats.cache_usage, self.stats.step_tokens) == (0, 0, 0, 0)

    def answer(self, request_id):
        answer = Answer()
        for output in self.outputs.get(request_id, []):
            answer.token_ids += output.token_ids
            answer.logprobs += output.logprobs
            answer.prompt_logprobs += output.prompt_logprobs
            answer.finish = output.finish
        return answer

    def cached_tokens(self, request_id):
        return self.outputs[request_id][0].cached_tokens

    def chunk_sizes(self):
        """For each step that computed something, its tokens by request."""
        steps = (step for step in self.runner.steps if step.chunks)
        return [{chunk.request_id: len(chunk.token_ids) for chunk in step.chunks} for step in steps]

    def admissions(self):
        return [request.id for step in self.runner.steps for request in step.admitted]
