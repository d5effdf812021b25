"""Installs as a user would, from a fresh copy of the checkout. The kernels are compiled only once for all routes."""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import httpx
import openai
import pytest
from packaging.requirements import Requirement

from tests.support.checkpoints import write_tiny
from tests.support.server import eventually, running

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CXX": "false", "CC": "false"}

pytestmark = pytest.mark.slow


def run(*command, env=None, **options):
    return subprocess.check_output(command, env=os.environ | (env or {}), text=True, **options)


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


@pytest.fixture
def clone(tmp_path):
    """With changes that are not committed yet, and nothing that git ignores."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run("git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm All", shell=True, cwd=clone)
    yield clone
    shutil.rmtree(clone)


@pytest.mark.timeout(2400)
def test_every_way_to_install_serves_a_model(clone, tmp_path, monkeypatch):
    """One test, since each step needs the one before, and two workers would each do them all."""
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", str(ROOT / "tests/support/compile_once.py"))
    monkeypatch.setenv("COMPILED_OBJECTS", os.environ.get("COMPILED_OBJECTS", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    check_make_serve(clone, tmp_path / "log")
    assert not (clone / ".venv/bin/pytest").exists()

    python = clone / ".venv/bin/python"
    run(python, "-m", "pip", "install", "--quiet", "build")
    run(python, "-m", "build", "--sdist", "--outdir", tmp_path, clone)
    [archive] = tmp_path.glob("*.tar.gz")
    # pip installs an archive in these two steps: it builds a wheel, and installs that.
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, archive)
    [wheel] = tmp_path.glob("*.whl")
    write_tiny(model := tmp_path / "model", "qwen2", "awq")
    for name, source, env in ("wheel", wheel, NO_COMPILER), ("git", f"git+file://{clone}", {}):
        venv.create(home := tmp_path / name, symlinks=True)
        run(python, "-m", "pip", "--python", home / "bin/python", "install", "--quiet", "--no-deps", source, env=env)
        # Only what Nybble depends on is there to borrow. Its own editable install is not seen this way.
        (packages_of(home) / "borrowed.pth").write_text(str(packages_of(clone / ".venv")))
        check_install(home, model)
    if platform.machine() == "x86_64":
        check_older_processors(tmp_path / "wheel")


def check_make_serve(clone, log):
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
    assert "Paris" in reply.choices[0].message.content
    assert "to int8" in log.read_text()


def check_install(home, model):
    nybble = home / "bin/nybble"
    with running([nybble, "serve", model, "--port", "0"]) as server:
        assert re.search(r"Kernels: (avx|neon)", server.log), server.log
        page = server.get("/")
        links = re.findall(r'''(?:src|href)="([^":#]+\.(?:js|css))"''', page.text)
        assert links and all(httpx.get(page.url.join(link)).is_success for link in links)
        assert run(nybble, "chat", server.url, "--max-tokens", "8", "--temperature", "0", input="Hi").strip()
    data = *(ROOT / "src/nybble/server/page").rglob("*"), *(ROOT / "src").rglob("*.jinja")
    files = [path.relative_to(ROOT / "src") for path in data]
    assert files and all((packages_of(home) / file).exists() for file in files if "__pycache__" not in file.parts)


def check_older_processors(home):
    """An instruction that the emulated processor lacks would end the program."""
    assert shutil.which("qemu-x86_64"), "This test needs Debian's qemu-user, or the like."
    program = """if True:
        from importlib import import_module
        for name in import_module("nybble.backends.cpu._processor").instruction_sets():
            print(import_module(f"nybble.backends.cpu._{name}").__name__)"""
    for processor, expected in ("Opteron_G1", []), ("SandyBridge", []), ("Haswell", ["nybble.backends.cpu._avx2"]):
        assert run("qemu-x86_64", "-cpu", processor, home / "bin/python", "-c", program).split() == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other machines go on without the kernels")
def test_a_source_build_without_a_compiler_says_what_to_install(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    ended = subprocess.run(command, env=os.environ | NO_COMPILER, capture_output=True, text=True)
    assert ended.returncode and "apt install g++" in ended.stderr
    assert len(ended.stderr.splitlines()) < 40, ended.stderr


def test_an_ascend_host_installs_without_a_compiler_and_keeps_its_pytorch(tmp_path):
    """An Arm host builds this way once compiling has failed. `setarch` can only claim a machine that never tries."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT]
    subprocess.run(["setarch", "linux32", *install], env=os.environ | NO_COMPILER, check=True)
    [installed] = metadata.distributions(name="nybble", path=[str(tmp_path / "site")])
    needs = [x for x in map(Requirement, installed.requires) if x.name.startswith(("torch", "triton"))]
    on_arm = [x for x in needs if x.marker.evaluate({"platform_machine": "aarch64", "extra": ""})]
    assert [(x.name, str(x.specifier)) for x in on_arm] == [("torch", "")]

    # Without `site`, the editable install and its kernels are out of sight.
    write_tiny(tmp_path / "model", "qwen2", "awq")
    program = "import nybble, sys; nybble.LLM(sys.argv[1]).generate('Hi'); print(nybble.__file__)"
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{sysconfig.get_path('purelib')}"}
    printed = subprocess.check_output([sys.executable, "-S", "-c", program, tmp_path / "model"], env=env, text=True)
    assert printed.startswith(str(tmp_path)) and not list(tmp_path.rglob("*.so"))
