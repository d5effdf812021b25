"""On a checkpoint that has scales folded into it, an adapter does what it did on the model that it was trained on."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from nybble import LLM, LoRARequest, RequestError, SamplingParams
from nybble.core.adapters import LoraModule
from nybble.core.messages import ModelFiles
from nybble.core.settings import Settings
from nybble.frontend.lora import LoRARegistry
from nybble.layers.base import Layer, find_layers
from nybble.server.apis.management import load_lora as load_route
from tests.lora.test_against_peft import PROMPT, SCORING, SMALL, adaptable, assert_as_merged, scores
from tests.quantize.test_families import WHOLE_GROUPS
from tests.quantize.test_formats import STORED, TOKENS
from tests.support.adapters import change_config, token_logprobs, write_adapter
from tests.support.checkpoints import write_tiny
from tests.support.families import FAMILIES, SHARED_CONFIG
from tests.support.marks import slow
from tests.support.quantizing import config_of, quantized, write_uneven
from tests.support.ranks import plan_for

# Fused and interleaved projections, norms with an offset, experts, recurrent layers and a squared ReLU.
QUICK = "phi3", "gemma3_text", "deepseek_v3", "qwen3_5_text", "nemotron_h"
# Each has the decoder layers of a family that is run: idefics3, qwen3_vl, qwen3_vl_moe or qwen2_5_vl.
COVERED = "llama", "mistral", "qwen3", "qwen3_moe", "qwen2", "qwen2_vl"
SHAPES = {
    "deepseek_v3": WHOLE_GROUPS | {"n_routed_experts": 8},
    # transformers tells by their shape whether experts are stored transposed, which a square does not show.
    "qwen3_vl_moe": {
        "text_config": SHARED_CONFIG | FAMILIES["qwen3_vl_moe"].text_config | {"moe_intermediate_size": 96}
    },
}
COMMIT = "1" * 40


def float_model(folder):
    auto = AutoModelForImageTextToText if "vision_config" in config_of(folder) else AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def with_rounding_errors(source, folder):
    """The float model, with its own norms and biases, and the checkpoint's matrices less their recorded scales.

    It computes what the checkpoint does only if no fold is missing from the record, and is near the source only if
    none is wrong. So a comparison with it need not allow for rounding.
    """
    folds, rounded = load((folder / "nybble.folds").read_bytes()), shutil.copytree(source, folder.parent / "rounded")
    (_, ours, checkpoint), (*_, original) = plan_for(folder), plan_for(source)
    content = torch.from_numpy(np.memmap(rounded / "model.safetensors", mode="r+"))
    for matrix in (each for path, layer in find_layers(ours, Layer) for each in layer.matrices(path)):
        if matrix.name.startswith("model.layers."):
            weight = checkpoint.read_linear(matrix.name, matrix.inputs, matrix.outputs, False, fused=matrix.fused)
            inputs, outputs = (folds.pop(f"{matrix.name}.{side}", torch.ones(1)) for side in ("inputs", "outputs"))
            unfolded = weight.dequantize() / inputs / outputs[:, None]
            rows = original.locate(matrix.name, matrix.outputs, matrix.fused)
            header = original.tensors.header(f"{rows.module}.weight")
            values = content[slice(*header.span)].view(torch.float32)
            values = values.view(header.shape[::-1]).T if header.transposed else values.view(header.shape)
            # A recorded scale that is too small shows on the source's scale, and one too large on the checkpoint's.
            unrounded = values[rows.indices()]
            for found, wanted in (unfolded, unrounded), (weight.dequantize(), unrounded * inputs * outputs[:, None]):
                assert (found - wanted).norm() < 0.5 * wanted.norm(), matrix.name
            values[rows.indices()] = unfolded
    assert not folds
    model = float_model(rounded)
    model.name_or_path = str(source)  # PEFT names it as an adapter's base.
    return model


@dataclass
class Case:
    source: Path
    folder: Path
    adapter: Path
    oracles: dict


def make_case(root, family, **recipe):
    source = write_uneven(root / "Tiny-Instruct", family, torch_dtype="float32", **SHAPES.get(family, {}))
    folder = quantized(source, root / "tiny-4bit", samples=1, **recipe)
    base = with_rounding_errors(source, folder)
    merged = write_adapter(root / "adapter", base, target_modules=adaptable(base))
    return Case(source, folder, root / "adapter", {None: base, "tuned": merged})


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("folds"), "qwen2")


@pytest.fixture
def adapter(case, tmp_path):
    return shutil.copytree(case.adapter, tmp_path / "adapter")


@pytest.fixture
def folder(case, tmp_path):
    return shutil.copytree(case.folder, tmp_path / "served")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a folder into an offline cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(folder, name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)
        return ModelFiles(str(snapshot), name)

    return add


def adapters_for(model, **options):
    files = model if isinstance(model, ModelFiles) else ModelFiles(str(model))
    return LoRARegistry(Settings(model=files.repository or files.folder, enable_lora=True), files, **options)


def key(model, adapter, trained_on=None):
    """The digest of the updates that would be served."""
    return adapters_for(model).requested(LoRARequest("mine", 1, adapter, trained_on=trained_on)).key


def naming(adapter, base):
    change_config(adapter, base_model_name_or_path=base and str(base))
    return adapter


@pytest.mark.parametrize("family", [name if name in QUICK else slow(name) for name in FAMILIES if name not in COVERED])
def test_every_fold_is_recorded_and_applied(tmp_path, family):
    case = make_case(tmp_path, family, format="compressed-tensors" if family in ("phi3", "mixtral") else "awq")
    text = [token for token in PROMPT if token >= 20]  # Among the first tokens is an image's placeholder.
    assert_as_merged(LLM(case.folder, dtype="float32", **SMALL), {"tuned": case.adapter}, case.oracles, prompt=text)


def test_it_stays_near_the_float_model_that_peft_merges_it_into(case, tmp_path):
    merged = write_adapter(tmp_path, float_model(case.source))
    llm = LLM(case.folder, dtype="float32", lora_modules=[f"tuned={case.adapter}"], **SMALL)

    def error(model, request):
        tokens, found = scores(llm.generate(PROMPT, SamplingParams(**SCORING), lora_request=request)[0])
        return (found - token_logprobs(model, tokens)).abs().mean()

    assert error(case.oracles["tuned"], LoRARequest("tuned", 1)) < 1e-4
    rounding = error(float_model(case.source), None)
    fitted, unfitted = (error(merged, LoRARequest("x", 1, tmp_path, trained_on=each)) for each in (None, "served"))
    assert fitted < 1.5 * rounding and unfitted > 3 * rounding


def test_the_source_is_known_by_its_name_or_by_its_weights(case, adapter, tmp_path):
    fitted, renamed = key(case.folder, adapter, "source"), shutil.copytree(case.source, tmp_path / "renamed")
    assert fitted != key(case.folder, adapter, "served")
    for base in (
        case.source,
        renamed,
        "maker/Tiny-Instruct",
        "unsloth/tiny-instruct-unsloth-bnb-4bit",
        "/elsewhere/Tiny-Instruct/",
        f"/elsewhere/hub/models--maker--Tiny-Instruct/snapshots/{COMMIT}",
    ):
        assert key(case.folder, naming(adapter, base)) == fitted, base


def test_a_base_that_is_known_only_by_its_folders_name_is_never_fitted_silently(case, adapter, caplog):
    key(case.folder, naming(adapter, case.source))
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
    key(case.folder, naming(adapter, "/elsewhere/Tiny-Instruct"))
    assert re.search(r"WARNING.*'/elsewhere/Tiny-Instruct', is not on this machine.*\"served\"", caplog.text)
    for parent in "quantized", "models-AWQ", "4bit", "quantized_models", "int4/latest":
        with pytest.raises(RequestError, match="is not on this machine"):
            key(case.folder, naming(adapter, f"/elsewhere/{parent}/Tiny-Instruct"))


def test_a_doubtful_base_is_refused_until_the_user_names_it(case, adapter, tmp_path):
    for base in None, "", "maker/another", "/elsewhere/tiny-4bit", "x" * 5000, "~nobody-at-all/x":
        with pytest.raises(RequestError, match=r'"trained_on" to .*"source".*"trained_on": "served"'):
            key(case.folder, naming(adapter, base))
    namesake = shutil.copytree(case.folder, tmp_path / "Tiny-Instruct")
    with pytest.raises(RequestError, match="is not on this machine"):
        key(namesake, naming(adapter, "/elsewhere/Tiny-Instruct"))
    write_tiny(tmp_path / "other", seed=1)
    with pytest.raises(RequestError, match="are unrelated"):
        key(case.folder, naming(adapter, tmp_path / "other"))

    module = json.dumps({"name": "flag", "path": str(adapter), "trained_on": "source"})
    adapters = LoRARegistry(Settings(model=str(case.folder), lora_modules=[module]), ModelFiles(str(case.folder)))
    context = SimpleNamespace(model=SimpleNamespace(adapters=adapters))
    load_route(context, {"lora_name": "route", "lora_path": str(adapter), "trained_on": str(case.source)})
    assert {each.adapter.key for each in adapters.listed.values()} == {key(case.folder, case.adapter)}


@pytest.mark.parametrize("version", [1, 2])
def test_one_that_was_trained_on_the_checkpoint_is_not_folded_again(case, folder, adapter, hub, tmp_path, version):
    if version == 1:
        record = json.loads((STORED / "1-awq" / "nybble.json").read_text())
        (folder / "nybble.json").write_text(json.dumps(record | {"model": case.source.name}))
        with pytest.raises(RequestError, match=r'version 1.*`nybble quantize`.*"trained_on": "served"'):
            key(folder, adapter)
    as_it_is = key(case.source, adapter)
    assert key(folder, adapter, "served") == as_it_is
    published = hub(folder, "maker/published")
    for base in folder, shutil.copytree(folder, tmp_path / "copy"), "maker/published":
        assert key(folder, naming(adapter, base)) == key(published, adapter) == as_it_is


@pytest.mark.parametrize("name", ["2-awq", "2-compressed-tensors"])
def test_the_folds_that_an_earlier_release_wrote_still_apply(case, name):
    """The logprobs are those of the model that PEFT merged the adapter into."""
    llm = LLM(STORED / name, tokenizer=case.source, dtype="float32", **SMALL)
    [result] = llm.generate(TOKENS, SamplingParams(**SCORING), lora_request=LoRARequest("x", 1, STORED / "2-adapter"))
    expected = torch.tensor(json.loads((STORED / "2-adapter" / "logprobs.json").read_text()))
    torch.testing.assert_close(scores(result)[1][: len(expected)], expected, atol=0.02, rtol=0)


def test_a_name_that_a_quantized_model_may_have_taken_is_doubtful(case, folder, adapter):
    record = json.loads((folder / "nybble.json").read_text())
    (folder / "nybble.json").write_text(json.dumps(record | {"model": "maker/Tiny-Instruct"}))
    for base in "maker/Tiny-Instruct", "unsloth/Tiny-Instruct", "/elsewhere/Tiny-Instruct":
        assert key(folder, naming(adapter, base)) == key(folder, adapter, "source")
    with pytest.raises(RequestError, match="is not on this machine"):
        key(folder, naming(adapter, "someone/Tiny-Instruct"))
    os.utime(naming(adapter, folder) / "adapter_config.json", (0, 0))
    with pytest.raises(RequestError, match="may have been replaced"):
        key(folder, adapter)
    assert key(folder, adapter, folder) == key(folder, adapter, "served")


def test_plain_rounding_folds_nothing(case, adapter, tmp_path):
    plain, as_it_is = quantized(case.source, tmp_path / "rtn", method="rtn"), key(case.source, adapter)
    assert not (plain / "nybble.folds").exists()
    assert key(plain, naming(adapter, None)) == as_it_is
    record = json.loads((STORED / "1-awq" / "nybble.json").read_text())
    (plain / "nybble.json").write_text(json.dumps(record | {"method": "rtn", "calibration": None}))
    assert key(plain, adapter) == as_it_is


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("nybble.folds", None, "nybble.folds is missing"),
        ("nybble.folds", lambda old: old[:-1] + bytes([old[-1] ^ 1]), "is not the file that nybble.json describes"),
        ("nybble.json", lambda old: old.replace(b"folds_sha256", b"x"), "is not the file that nybble.json describes"),
        ("nybble.json", lambda old: old[:-9], "not valid JSON"),
        ("nybble.json", lambda old: b"{}", "is damaged"),
        ("nybble.json", lambda old: b'{"format_version": 3}', "Upgrade Nybble"),
    ],
)
def test_a_spoiled_record_refuses_adapters_and_not_the_model(case, folder, name, spoil, message):
    (folder / name).write_bytes(spoil((folder / name).read_bytes())) if spoil else (folder / name).unlink()
    plan_for(folder)
    with pytest.raises(RequestError, match=message):
        key(folder, case.adapter)


def test_the_folds_of_a_hub_model_are_fetched(case, hub, monkeypatch):
    files = hub(case.folder, "maker/published")
    for name in "nybble.folds", "model.safetensors":
        Path(files.folder, name).unlink()
    with pytest.raises(RequestError, match=r"maker/published .* could not be downloaded"):
        key(files, case.adapter)

    def download(repository, name, revision, cache_dir):
        assert (repository, revision) == ("maker/published", COMMIT)
        return shutil.copy(case.folder / name, files.folder)

    monkeypatch.setattr("nybble.checkpoint.hub.hf_hub_download", download)
    assert key(files, case.adapter) == key(case.folder, case.adapter)


def test_it_is_not_fitted_to_files_that_came_after_the_start(case, folder):
    adapters = adapters_for(folder)
    quantized(case.source, folder, overwrite=True, method="rtn")
    with pytest.raises(RequestError, match="changed since the start"):
        adapters.add(LoraModule("mine", str(case.adapter)))


def worst_error(model, adapter, oracle, trained_on=None):
    request = LoRARequest("mine", 1, adapter, trained_on=trained_on)
    [result] = LLM(model, dtype="float32", **SMALL).generate(PROMPT, SamplingParams(**SCORING), lora_request=request)
    tokens, found = scores(result)
    return (found - token_logprobs(oracle, tokens)).abs().max()


def test_another_makers_scales_are_found_from_the_float_model(case, folder, adapter, hub):
    for name in "nybble.json", "nybble.folds":
        (folder / name).unlink()
    keys = set()
    for base, needed in [("unsloth/float-unsloth-bnb-4bit", "unsloth/float"), ("maker/float", "maker/float")]:
        with pytest.raises(RequestError, match=f'is not on this machine.*`hf download {needed}`.*"served"'):
            key(folder, naming(adapter, base))
        hub(case.source, needed)
        keys.add(key(folder, adapter))
    assert len(keys) == 1
    fitted, unfitted = (worst_error(folder, adapter, case.oracles["tuned"], each) for each in (None, "served"))
    assert fitted < 0.1 * unfitted

    published = hub(folder, "maker/published")
    Path(published.folder, "model.safetensors").unlink()
    adapters_for(published, downloads=False).add(LoraModule("planned", str(adapter)))


@pytest.mark.parametrize("family", ["qwen3_next", slow("granitemoehybrid")])
def test_a_hybrids_scales_are_found_from_the_float_model_too(tmp_path, family):
    case = make_case(tmp_path, family)
    for name in "nybble.json", "nybble.folds":
        (case.folder / name).unlink()
    errors = (worst_error(case.folder, case.adapter, case.oracles["tuned"], each) for each in (None, "served"))
    assert next(errors) < 0.1 * next(errors)


def test_one_that_was_trained_on_folded_weights_is_fitted_to_float_ones(case, adapter):
    with pytest.raises(RequestError, match="is not on this machine"):
        key(case.source, naming(adapter, "maker/Tiny-Instruct-AWQ"))

    # The scales from the checkpoint to its source undo those that it records.
    [there, back, original] = (
        adapters_for(model).requested(LoRARequest("x", 1, adapter, trained_on=base)).updates
        for model, base in [(case.folder, "source"), (case.source, case.folder), (case.source, "served")]
    )
    for name, update in original.items():
        folded, unfolded, plain = (
            torch.frombuffer(each.up, dtype=torch.float32).view(each.rank, -1).T
            @ torch.frombuffer(each.down, dtype=torch.float32).view(each.rank, -1)
            for each in (there[name], back[name], update)
        )
        assert (folded * unfolded / plain**2 - 1).abs().nanmedian() < 0.1


@pytest.mark.parametrize(
    ("weight_format", "step", "has_folds"),
    [
        ("ct", "GPTQModifier", False),
        ("ct", "AWQModifier", True),
        ("ct", None, True),
        ("float", "SmoothQuantModifier", True),
        ("awq-old", None, True),
        ("gptq", None, False),
        ("fp8", None, False),
    ],
)
def test_which_checkpoints_may_have_folds(tmp_path, adapter, weight_format, step, has_folds):
    folder = tmp_path / "served"
    write_tiny(folder, "qwen2", weight_format)
    if step:
        (folder / "recipe.yaml").write_text(f"stage:\n  modifiers:\n    {step}:\n      ignore: [lm_head]\n")
    write_tiny(tmp_path / "float")
    assert key(folder, adapter, tmp_path / "float") == key(folder, adapter, "served")  # No scale is other than 1.
    if has_folds:
        with pytest.raises(RequestError, match="is not named"):
            key(folder, naming(adapter, None))
    else:
        assert key(folder, naming(adapter, None)) == key(folder, adapter, "served")


def test_rounding_at_the_start_needs_no_base(case, adapter):
    settings = Settings(model=str(case.source), enable_lora=True, quantization="int4")
    request = LoRARequest("mine", 1, naming(adapter, "maker/absent"))
    assert LoRARegistry(settings, ModelFiles(str(case.source))).requested(request).key == key(
        case.source, adapter, "served"
    )


def test_a_format_that_only_overrides_make_readable_has_its_folds_too(tmp_path, adapter):
    write_tiny(folder := tmp_path / "served", "qwen2", "awq")
    config = config_of(folder)
    overrides = {"quantization_config": config.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(config))
    adapters = LoRARegistry(
        Settings(model=str(folder), enable_lora=True, hf_overrides=overrides), ModelFiles(str(folder))
    )
    with pytest.raises(RequestError, match="is not named"):
        adapters.add(LoraModule("mine", str(naming(adapter, None))))


def test_a_source_that_has_folds_of_its_own(case, adapter, tmp_path):
    """As SmoothQuant leaves a model. It has the name of the one that the adapter was trained on."""
    source = write_uneven(tmp_path / "Tiny-Instruct", "qwen2", torch_dtype="float32")
    tensors, scales = load((source / "model.safetensors").read_bytes()), torch.linspace(0.25, 4, 128)
    for name in tensors:
        if name.endswith(("post_attention_layernorm.weight", "gate_proj.weight", "up_proj.weight")):
            tensors[name] = tensors[name] * (1 / scales if "norm" in name else scales)
    save_file(tensors, source / "model.safetensors")
    (source / "recipe.yaml").write_text("SmoothQuantModifier: {}")
    folder, merged = quantized(source, tmp_path / "out", samples=1), write_adapter(adapter, float_model(case.source))
    assert worst_error(folder, adapter, merged) < 0.5 * worst_error(folder, adapter, merged, "source")
    with pytest.raises(RequestError, match="is not on this machine"):
        key(folder, naming(adapter, "maker/Tiny-Instruct"))
