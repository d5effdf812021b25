import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from tests.support.server import eventually

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_make_serve_works_alone_on_a_fresh_clone(tmp_path):
    clone, log = tmp_path / "clone", tmp_path / "log"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.so"))
    with log.open("w") as output:
        make = subprocess.Popen(
            ["make", "serve", "FLAGS=--port 0"], cwd=clone, stdout=output, stderr=output, process_group=0
        )

    def address():
        assert make.poll() is None, log.read_text()
        return re.search(r"Serving (\S+) at (\S+)\n", log.read_text())

    try:
        model, url = eventually(address, seconds=1500).groups()
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
            model=model, messages=[{"role": "user", "content": "What is the capital of France?"}], temperature=0
        )
    finally:
        if make.poll() is None:
            os.killpg(make.pid, signal.SIGTERM)
        make.wait()
        shutil.rmtree(clone)
    assert "Paris" in reply.choices[0].message.content
    assert "to int8" in log.read_text()
