"""The real frontend and HTTP routes, on an engine that writes what a test tells it to, as far as a grammar lets it."""

import socket
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
from starlette.testclient import TestClient

from nybble.core.devices import ParallelLayout
from nybble.core.messages import EngineOutput, ModelFiles, Request, SchedulerStats, StepReport
from nybble.core.plan import Limits, Plan
from nybble.core.settings import ServerSettings, Settings
from nybble.frontend.input_processor import InputProcessor, read_assets
from nybble.runner.grammar_compiler import GrammarCompiler
from nybble.runner.structured_output import GrammarState
from nybble.server.app import build_app
from nybble.server.engine_client import EngineClient, ServedModel
from nybble.server.handler import AppState
from nybble.server.metrics import Metrics


def frontend_for(folder, vocabulary_size, context_length, **options):
    """An input processor for a model's small files, with no model behind it."""
    settings = Settings(model=str(folder), **options)
    limits = Limits(
        context_length=context_length, block_size=16, num_kv_blocks=4, max_num_batched_tokens=64, max_num_seqs=1
    )
    plan = Plan(
        family="",
        weight_format="",
        vocabulary_size=vocabulary_size,
        dtype="float32",
        kv_cache_dtype="float32",
        limits=limits,
        vision=None,
        ties={},
        layout=ParallelLayout(),
        ranks=[],
        notes=[],
        shortfall=None,
    )
    return InputProcessor(read_assets(settings, ModelFiles(str(folder))), settings, plan)


class ScriptedEngine:
    """Answers each request with `script`, a token a step. Where a mask allows only one token, that comes first."""

    working_replicas = 1

    def __init__(self, tokenizer):
        self._tokenizer, self._compiler = tokenizer, GrammarCompiler()
        self._reader, self._writer = socket.socketpair()
        self._reports = []
        self.script = self.prompt = ""
        self.was_blocked = False  # The grammar did not allow the script, and the reply was cut there.

    def send(self, commands):
        for request in (each for each in commands if isinstance(each, Request)):
            self._reports += (StepReport([each], SchedulerStats()) for each in self.outputs(request))
        self._writer.send(b".")

    def outputs(self, request):
        self.prompt, self.was_blocked = self._tokenizer.decode(request.prompt), False
        sampling = request.sampling
        grammar = sampling.grammar and GrammarState(self._compiler.prepare(request))
        wishes = self._tokenizer.encode(self.script, add_special_tokens=False, field="")
        for count in range(1, sampling.max_tokens + 1):
            mask = grammar.mask() if grammar else None
            allowed = wishes[:1] if mask is None else np.unpackbits(mask, bitorder="little").nonzero()[0].tolist()
            if wishes[0] not in allowed and len(allowed) > 1:
                self.was_blocked = True
                yield EngineOutput(request_id=request.id, finish="length")
                return
            token = wishes.pop(0) if wishes[0] in allowed else allowed[0]
            finish = "stop" if token in sampling.end_token_ids else "length" if count == sampling.max_tokens else None
            yield EngineOutput(request_id=request.id, token_ids=[token], finish=finish)
            if finish:
                return
            if grammar:
                grammar.advance(token)

    def poll(self):
        self._reader.recv(4096)
        reports, self._reports = self._reports, []
        return reports

    def fileno(self):
        return self._reader.fileno()

    def set_paused(self, request_ids, is_paused):
        """A reply is written all at once."""

    def close(self):
        self._reader.close()
        self._writer.close()


@contextmanager
def scripted_server(frontend):
    """Yields the engine, and an HTTP client that the official ones take as `http_client`."""
    with closing(ScriptedEngine(frontend.tokenizer)) as engine:
        client = EngineClient(engine, Metrics("tiny", frontend.plan.limits), ServerSettings())
        model = ServedModel(["tiny"], "tiny", frontend, client, SimpleNamespace(listed={}), {})
        with TestClient(build_app(AppState(model), ServerSettings(), [])) as http:
            task = http.portal.start_task_soon(client.handle_outputs)
            yield engine, http
            task.cancel()
