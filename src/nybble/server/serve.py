"""Starts a server, in the order that reports mistakes soonest and loads the most at once."""

import logging
import os
import time
from contextlib import closing

from nybble.checkpoint.files import locate
from nybble.cluster.process import EngineProcess
from nybble.cluster.summary import describe
from nybble.core.errors import StartupError
from nybble.core.settings import ServerSettings, Settings
from nybble.server.port import Port

log = logging.getLogger(__name__)


def serve(settings: Settings, server: ServerSettings) -> None:
    """Returns after Ctrl-C or SIGTERM. Raises StartupError, or EngineError if the engine dies."""
    keys = _api_keys(server)
    with closing(Port(server.host, server.port)) as port:
        files = locate(settings.model, settings.revision, settings.download_dir)
        with closing(EngineProcess(settings, files)) as engine:
            # These imports take seconds, which the rank now spends loading.
            from nybble.frontend.admission import Frontend
            from nybble.frontend.assets import read_assets
            from nybble.server.app import build_app
            from nybble.server.dispatcher import Dispatcher
            from nybble.server.loop import run_until_stopped
            from nybble.server.metrics import Metrics
            from nybble.server.service import Service

            started = time.perf_counter()
            assets = read_assets(settings, files)
            tokenizer_seconds = time.perf_counter() - started
            ready = engine.wait_until_ready()
            for line in describe(ready):
                log.info("%s", line)
            log.info("Tokenizer: %.1f s, while the model loaded", tokenizer_seconds)

            names = server.served_model_name or [settings.model]
            dispatcher = Dispatcher(engine, Metrics(names[0], ready.plan.limits))
            service = Service(Frontend(assets, settings, ready.plan), dispatcher, names, root=settings.model)
            run_until_stopped(build_app(service, keys), service, port, server)


def _api_keys(server: ServerSettings) -> list[str]:
    if not all(key.strip() for key in server.api_key):
        raise StartupError("--api-key is empty. Give a key, or leave the flag out to serve without one.")
    from_environment = os.environ.get("VLLM_API_KEY")
    return server.api_key or ([from_environment] if from_environment else [])
