"""Every family that generates is quantized, served, and measured against its float model on other text."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.families import FAMILIES
from tests.support.marks import slow
from tests.support.quantizing import config_of, quantized, some_text, tensors_of, write_uneven
from tests.support.ranks import Rank

# Between them, these have every kind of fold, fused and stacked tensors, latent attention and a vision encoder.
QUICK = "qwen2_5_vl", "granitemoe", "deepseek_v3", "gemma3_text", "phi3", "qwen3_5_text", "nemotron_h", "lfm2"
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
TWO_LAYERS = {"num_hidden_layers": 2}
WHOLE_GROUPS = TWO_LAYERS | {"q_lora_rank": 64}
# Each expert takes as long as a dense MLP.
SMALLER = {
    "deepseek_v2": {"num_hidden_layers": 2, "n_routed_experts": 8},
    "deepseek_v3": WHOLE_GROUPS | {"n_routed_experts": 8},
    "qwen2_moe": {"num_experts": 4},
    "nemotron_h": {"n_routed_experts": 4},
    **{name: {"num_experts": 4} for name in ("qwen3_moe", "qwen3_next", "lfm2_moe")},
}
CONVOLUTION = r"\.(conv1d|conv\.conv)\."
STAYS_FLOAT = (
    r"vis|connector|projector|embed|per_layer_|lm_head|\.gate\.|_gate\.|router|_a_proj|kv_b_proj|indexer|norm|"
    rf"{CONVOLUTION}|in_proj_(a|b|ba)\.|A_log|dt_bias|\.D$|expert_bias"
)
MAY_TAKE_SCALES = r"layers\.\d+\.(\w*norm|\w+\.norm\.|linear_attn\.in_proj)"


def divergence(source, *others):
    """The median, since a token whose router tips over would swamp a mean."""
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(some_text(1, 300)).ids
    truth, *found = (Rank(each, dtype="float32").logits(tokens).log_softmax(1) for each in (source, *others))
    return [float((truth.exp() * (truth - each)).sum(1).median()) for each in found]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_calibration_beats_rtn(tmp_path, family):
    source = write_uneven(tmp_path / "float", family, **SMALLER.get(family, {}))
    calibrated, plain = quantized(source, tmp_path / "calibrated"), quantized(source, tmp_path / "rtn", method="rtn")
    ours, rtn = divergence(source, calibrated, plain)
    assert ours < 0.7 * rtn and rtn < 0.5  # Unrelated predictions are over 3 apart.

    before, after = tensors_of(source), tensors_of(calibrated)
    kept = {name for name in before if re.search(STAYS_FLOAT, name)}
    assert all(after[name].dtype == before[name].dtype for name in kept)
    assert all(torch.equal(after[name], before[name]) for name in kept if not re.search(MAY_TAKE_SCALES, name))
    odd = {name for name in after if ".shared_expert." in name and family == "qwen2_moe"}  # It is 200 wide.
    assert not [name for name in after.keys() - kept - odd if name.endswith(".weight")]

    # Older engines take the list as substrings.
    listed = config_of(calibrated)["quantization_config"]["modules_to_not_convert"]
    for name, tensor in after.items():
        if (tensor.ndim == 2 or re.search(CONVOLUTION + "weight", name)) and not re.search(
            r"embed_tokens|backbone\.embeddings", name
        ):
            assert any(each in name for each in listed) == name.endswith((".weight", "_weight")), name

    def modules(tensors):
        return {name.rpartition(".")[0] for name in tensors if not re.search(r"experts|moe\.\w+_linear", name)}

    assert modules(after) == modules(before)


@pytest.mark.parametrize(
    ("family", "config", "folded"),
    [
        (
            "qwen3_5_text",
            {"layer_types": ["linear_attention"]},
            ["linear_attn.in_proj_z.inputs", "linear_attn.in_proj_a.inputs", "linear_attn.out_proj.inputs"],
        ),
        ("lfm2", {"layer_types": ["conv"]}, ["conv.in_proj.x.inputs", "conv.in_proj.c.outputs"]),
        ("nemotron_h", {"hybrid_override_pattern": "M"}, ["mixer.in_proj.dt.inputs", "mixer.out_proj.inputs"]),
        ("nemotron_h", {"hybrid_override_pattern": "M-"}, ["mixer.up_proj.inputs", "mixer.up_proj.outputs"]),
    ],
)
def test_the_hybrids_layers_take_scales(tmp_path, family, config, folded):
    """A layer that took none would still be right, only less close."""
    layers = len(config.get("hybrid_override_pattern", "1"))
    source = write_uneven(tmp_path / "float", family, num_hidden_layers=layers, **config)
    folds = load_file(quantized(source, tmp_path / "out", samples=1) / "nybble.folds")
    for name in folded:
        assert folds[f"model.layers.{layers - 1}.{name}"].log().std() > 0.05, name


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_layers_that_predict_further_tokens_are_left_out(tmp_path, family, caplog):
    source = write_uneven(tmp_path / "float", family)
    save_file(tensors_of(source) | {"mtp.fc.weight": torch.ones(128, 256)}, source / "model.safetensors")
    out = quantized(source, tmp_path / "out", method="rtn")
    assert "mtp" not in str([*tensors_of(out), config_of(out)["quantization_config"]])
    assert "mtp only predicts further tokens, and is left out" in caplog.text


def test_an_expert_that_the_text_never_reaches_is_no_worse_than_with_rtn(tmp_path):
    shape = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 6, "n_group": 1, "topk_group": 1}
    source = write_uneven(tmp_path / "float", "deepseek_v3", **shape)

    def steer(folder, bias):
        tensors = tensors_of(folder)
        tensors["model.layers.0.mlp.gate.e_score_correction_bias"][:3] = bias
        save_file(tensors, folder / "model.safetensors")

    steer(source, -100)
    folders = source, quantized(source, tmp_path / "calibrated"), quantized(source, tmp_path / "rtn", method="rtn")
    for folder in folders:
        steer(folder, 100)  # Now every token goes to those three alone.
    x = tensors_of(source)["model.layers.0.post_attention_layernorm.weight"].float() * torch.randn(
        256, 128, generator=torch.Generator().manual_seed(0)
    )
    layers = [Rank(folder, dtype="float32").model.model.layers[0].mlp for folder in folders]
    truth, ours, rtn = (each.experts(x, *each.gate(x)) for each in layers)
    assert (ours - truth).norm() < (rtn - truth).norm()


@pytest.mark.parametrize(
    ("family", "config", "takes_scales"), [("gpt_oss", {}, False), slow("mixtral", {"hidden_act": "gelu"}, True)]
)
def test_experts_are_calibrated_through_their_own_activation(tmp_path, family, config, takes_scales):
    """Scales would not pass a clamp or an offset unchanged."""
    source = write_uneven(tmp_path / "float", family, num_hidden_layers=1, num_local_experts=4, **config)
    folders = source, quantized(source, tmp_path / "calibrated"), quantized(source, tmp_path / "rtn", method="rtn")
    assert any(".experts." in name for name in load_file(folders[1] / "nybble.folds")) == takes_scales
    x = tensors_of(source)["model.layers.0.post_attention_layernorm.weight"].float() * torch.randn(
        256, 128, generator=torch.Generator().manual_seed(0)
    )
    truth, ours, rtn = (Rank(folder, dtype="float32").model.model.layers[0].mlp(x) for folder in folders)
    assert (ours - truth).norm() < (rtn - truth).norm()


@pytest.mark.parametrize(
    ("family", "weight_format", "config"),
    [
        ("deepseek_v3", "fp8", WHOLE_GROUPS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}),
        ("qwen2", "float", {"tie_word_embeddings": True, "torch_dtype": "float16"}),
        ("llama", "float", {"attention_bias": True, "mlp_bias": True, "torch_dtype": "float32"}),
        slow("qwen3_5_text", "fp8", {"num_hidden_layers": 3, "attention_bias": True}),
        slow("lfm2", "float", {"layer_types": ["conv"], "conv_bias": True}),
        slow("nemotron_h", "float", TWO_LAYERS | {"hybrid_override_pattern": "ME", "moe_latent_size": 64}),
        slow("nemotron_h", "float", TWO_LAYERS | {"hybrid_override_pattern": "M-", "use_bias": True, "mlp_bias": True}),
        # Its time steps fill no whole word, so Mamba stays in floats.
        slow("granitemoehybrid", "float", {"layer_types": ["mamba"], "mamba_n_heads": 4, "num_local_experts": 0}),
    ],
)
def test_other_kinds_of_source(tmp_path, family, weight_format, config):
    source = write_uneven(tmp_path / "float", family, weight_format, **{"num_hidden_layers": 1} | config)
    ours, rtn = divergence(
        source, quantized(source, tmp_path / "calibrated"), quantized(source, tmp_path / "rtn", method="rtn")
    )
    assert ours < 0.7 * rtn and rtn < 0.5  # Unrelated predictions are over 3 apart.
