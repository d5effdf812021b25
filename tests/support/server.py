"""Runs `nybble serve` as a user would: a real process, on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

NYBBLE = [sys.executable, "-c", "from nybble.cli.main import main; raise SystemExit(main())"]
PATIENCE_SECONDS = 600


def eventually(condition, seconds=PATIENCE_SECONDS):
    """Waits until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    def client(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def get(self, path, **options):
        return httpx.get(self.url + path, timeout=PATIENCE_SECONDS, **options)

    def post(self, path, body=None, **options):
        return httpx.post(self.url + path, json=body, timeout=PATIENCE_SECONDS, **options)

    def metric(self, name, **labels):
        """The sum of the samples of `vllm:<name>` that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def serving(model, *flags, env=None):
    return running([*NYBBLE, "serve", str(model), "--port", "0", *map(str, flags)], env)


@contextmanager
def running(command, env=None):
    """Yields a Server that is ready for requests. It has a process group of its own, as in a terminal."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}), process_group=0)
        server = Server(process, Path(log.name))

        def address():
            assert process.poll() is None, f"the server exited:\n{server.log}"
            return re.search(r"Serving .* at (https?://\S+)\n", server.log)

        try:
            server.url = eventually(address)[1]
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            process.wait()
