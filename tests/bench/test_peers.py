"""`make bench`, with mocks in place of the peers."""

import json
import sys
import time
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import msgspec
import psutil
import pytest

from benchmarks.peers import chart, engines, usage
from benchmarks.peers.__main__ import main
from benchmarks.peers.comparison import Comparison
from benchmarks.peers.record import Figure, Record
from nybble.bench.workloads import NAMED
from nybble.core.errors import NybbleError
from tests.bench.fake_server import serving
from tests.support.checkpoints import write_tiny

ROOT, MOCKS = Path(__file__).parents[2], Path(__file__).with_name("mock_peers")
WORKLOADS = {workload.name: workload for workload in NAMED}
TOKEN_IDS = range(10, 200)
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def llama_server(tmp_path):
    path = tmp_path / "llama-server"
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" "{MOCKS}/llama-server.py" "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def mock(llama_server):
    return lambda name, behaviour: engines.llama_cpp(llama_server, behaviour, 1, [])._replace(name=name)


@pytest.fixture
def compare(tmp_path):
    """Returns what was saved, and checks that no process is left."""

    def run(chosen, launches=0, **rounds):
        path, record = tmp_path / "results.json", Record("tiny", "here", {e.name: e.origin for e in chosen})
        comparison = Comparison(chosen, TOKEN_IDS, record, path)
        comparison.run_workloads([(WORKLOADS[name], repeat) for name, repeat in rounds.items()])
        comparison.run_launches(launches)
        return msgspec.json.decode(path.read_bytes(), type=Record)

    before = set(psutil.Process().children())
    yield run
    assert set(psutil.Process().children()) <= before


def test_engines_take_turns_and_a_failed_round_costs_only_its_figure(compare, capsys):
    log = []
    with serving(log) as ours, serving(log, context=520) as theirs:
        chosen = [engines.at_url("Nybble", ours.url), engines.at_url("peer", theirs.url)]
        record = compare(chosen, long=1, prefill=2, launches=1)

    assert [url for url, _ in log] == [ours.url, theirs.url] * 4
    assert list(record.figures) == ["long_prefill", "long_decode", "prefill"], "a URL has no launch and no memory"
    prefill = record.figures["prefill"]
    assert prefill.ratios == {"peer": median(prefill.rounds["Nybble"]) / median(prefill.rounds["peer"])}
    assert not record.figures["long_decode"].ratios
    [problem] = record.problems
    assert "peer has no figure for a round of long" in problem and "The context is 520 tokens" in problem
    assert capsys.readouterr().out.count("ratio so far") == 2
    header, _, long_prefill, _, last = ([cell.strip() for cell in row.split("|")] for row in record.table().split("\n"))
    assert header[1:-1] == ["tiny", "Unit", "Nybble", "peer", "Ratio"]
    assert (long_prefill[4:-1], last[5]) == (["", ""], f"{prefill.ratios['peer']:.2f}")


def test_images_are_compared_only_if_their_tokens_agree(compare):
    counts = {"Nybble": 1146, "alike": 1142, "coarse": 1080}
    with serving(chat_tokens=1146) as a, serving(chat_tokens=1142) as b, serving(chat_tokens=1080) as c:
        record = compare(list(map(engines.at_url, counts, (a.url, b.url, c.url))), picture=1)
    assert (record.picture_tokens, list(record.figures["picture"].ratios)) == (counts, ["alike"])
    assert ["messages" in body for _, body in b.log] == [True, True]  # The warm-up too.
    [problem] = record.problems
    assert "coarse" in problem and "1,080 tokens, and Nybble's 1,146" in problem


def test_memory_counts_every_process_and_each_launch_is_timed(compare, mock):
    record = compare([mock("Nybble", "plain"), mock("peer", "large")], prefill=1, launches=2)
    memory, launch = record.figures["memory"], record.figures["launch"]
    [ours], [theirs] = memory.rounds.values()
    assert 200 < theirs - ours < 230
    assert memory.ratios == {"peer": pytest.approx(theirs / ours)}
    assert [len(rounds) for rounds in launch.rounds.values()] == [2, 2]
    assert not record.problems


def test_a_peer_that_spins_during_anothers_turn_is_reported(compare, mock, monkeypatch):
    def wait_for_spinning(body):
        if body["max_tokens"] == 1:
            [peer] = (child for child in psutil.Process().children() if "spins" in child.cmdline())
            enough = usage.processor_seconds(peer) + 0.2
            while usage.processor_seconds(peer) < enough:
                time.sleep(0.01)

    monkeypatch.setattr(usage, "_GLANCES", 1)
    with serving() as ours:
        ours.on_request = wait_for_spinning
        record = compare([engines.at_url("Nybble", ours.url), mock("peer", "spins")], prefill=1)
    [problem] = record.problems
    assert problem.startswith("peer kept") and "during Nybble's round of prefill" in problem


def test_an_engine_that_cannot_start_is_named_with_the_cause(compare, mock):
    with pytest.raises(NybbleError, match=r"peer did not start: .* code 1, .*peer.log ends: failed to load the model"):
        compare([mock("Nybble", "plain"), mock("peer", "missing")], prefill=1)
    with pytest.raises(NybbleError, match="OpenVINO did not start: cannot run no/python"):
        compare([engines.openvino("no/python", "model", 1)], prefill=1)


def test_openvino_runs_the_same_workloads_in_its_child(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(MOCKS))
    with engines.openvino(sys.executable, "model", 1).start(tmp_path / "log") as running:
        began = time.perf_counter()
        crowd = running.run_round(WORKLOADS["crowd"], TOKEN_IDS)
        prompt, bystander = running.run_round(WORKLOADS["gap"], TOKEN_IDS)
        ended = time.perf_counter()

    assert [(stream.prompt_tokens, stream.output_tokens) for stream in crowd] == [(64, 64)] * 16
    assert max(stream.sent for stream in crowd) < min(stream.arrivals[0] for stream in crowd)
    assert (prompt.prompt_tokens, bystander.output_tokens) == (4096, 1 + 4096 // 256 + 1)
    assert began < bystander.arrivals[0] < prompt.sent < prompt.finished < bystander.finished < ended


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workload", "decod"], "not one of decode"),
        (["--workload", "long:0"], "whole number from 1"),
        (["--llama-cpp-flags=-v"], "needs --llama-cpp"),
    ],
)
def test_bad_flags_are_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


def test_embeddings_alone_start_no_engine_and_give_their_benchmarks_status(monkeypatch):
    commands = []
    monkeypatch.setattr("subprocess.call", lambda command: commands.append(command[1:]) or 3)
    assert main(["no/such-model", "--workload", "embeddings:4"]) == 1
    assert commands == [["-m", "benchmarks.embeddings", "--rounds", "4"]]
    monkeypatch.setattr("subprocess.call", lambda command: 0)
    assert main(["no/such-model", "--workload", "embeddings"]) == 0


def test_the_chart_joins_files_and_draws_ratios_from_one(tmp_path):
    def saved(name, **ratios):
        figures = {figure: Figure("ms", ratios={"peer": ratio}) for figure, ratio in ratios.items()}
        Record("R&D", "here", {}, figures).save(tmp_path / name)
        return str(tmp_path / name)

    output = ["-o", str(tmp_path / "chart.svg")]
    chart.main([saved("a", decode=9, memory=0.5), saved("b", decode=4), *output])

    svg = ElementTree.parse(tmp_path / "chart.svg")
    assert {"R&D, beside peer", "4.00", "0.50"} <= {text.text for text in svg.iter(f"{SVG}text")}
    (one, ahead), (start, behind) = ((float(b.get("x")), float(b.get("width"))) for b in svg.iter(f"{SVG}rect"))
    assert (start + behind, 2 * behind) == pytest.approx((one, ahead), abs=0.3)
    with pytest.raises(SystemExit, match="no ratio"):
        chart.main([saved("alone"), *output])
    with pytest.raises(SystemExit, match="not saved by"):
        chart.main([output[1], *output])


@pytest.mark.slow
def test_the_command_launches_nybble_beside_a_peer(tmp_path, llama_server, capsys):
    write_tiny(tmp_path / "tiny", weight_format="awq", max_position_embeddings=8192)
    words = [tmp_path / "tiny", "--llama-cpp", llama_server, "plain", "--token-ids", 10, 200, "--no-kernels"]
    words += ["--workload", "prefill:2", "crowd", "launch", "--repeat", 1, "--output", tmp_path / "out/run.json"]
    words += ["--server", "fork", f"{llama_server} -m plain"]
    assert main(list(map(str, words))) == 0

    figures = json.loads((tmp_path / "out/run.json").read_text())["figures"]
    rounds = {name: [len(values) for values in figure["rounds"].values()] for name, figure in figures.items()}
    assert rounds == {"prefill": [2] * 3, "crowd": [1] * 3, "memory": [1] * 3, "launch": [1] * 3}
    assert f"{figures['memory']['ratios']['llama.cpp']:.2f}" in capsys.readouterr().out
    assert "8,192" in (tmp_path / "out/run.Nybble.log").read_text()
