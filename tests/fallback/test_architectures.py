"""A few of the architectures that `make test-architectures` goes through, and what must be refused."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nybble.core.errors import StartupError
from nybble.core.specs import AttentionSpec
from nybble.layers.base import find_layers
from nybble.models.fallback import check, lowering
from nybble.models.fallback.layers import PagedAttention, SelectColumns, TorchOperations
from nybble.models.fallback.patterns import as_factor
from tests.models.test_mixtures import edit
from tests.support.architectures import PAGE, TOLERANCE, compare, try_architecture
from tests.support.decoders import DECODERS, change_config, write_decoder
from tests.support.marks import slow
from tests.support.ranks import Rank, plan_for

MASKS = "bias", "masked_bias"


def section(title):
    return PAGE.read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]


def test_the_page_has_each_architecture_of_the_installed_transformers_once():
    native, fallback = (re.findall(r"`(\S+)`", section(title)) for title in ("Native", "Through the fallback"))
    others = re.findall(r"^\| `(?!model_type)(\S+)`", PAGE.read_text(), re.MULTILINE)
    assert len(native + fallback) >= 110
    if f"transformers {transformers.__version__}," not in " ".join(PAGE.read_text().split()):
        pytest.skip("the page is of another release. `make test-architectures` rewrites it")
    assert sorted(native + fallback + others) == sorted(DECODERS)


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt2",  # Learned positions, LayerNorm, and fused projections that are stored transposed.
        "cohere2",  # Sliding windows, interleaved RoPE, and attention beside the MLP.
        "olmoe",  # Experts.
        slow("llama4"),  # Its own kind of experts, queries scaled by position, and a vision encoder to pass over.
        slow("opt"),  # Positions that are counted from the mask.
        slow("gpt_neox"),  # Queries, keys and values that take turns by head, and partial RoPE.
        slow("phi"),  # A bias on the logits.
        slow("minicpm3"),  # Keys and values of different sizes.
        slow("gemma3n_text"),  # Several residual streams, and capped logits.
        slow("exaone"),  # Llama's class, with other names for its tensors.
        slow("bert"),  # An encoder that was trained as a decoder.
    ],
)
def test_it_agrees_with_transformers(model_type):
    assert try_architecture(model_type) == ("fallback", "")
    assert f"`{model_type}`" in section("Through the fallback")


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("bert", {"is_decoder": False}, "is not causal attention"),
        ("falcon", {"alibi": True}, "has a mask or bias of its own, as ALiBi"),
        ("bloom", {}, "computes attention without transformers' attention interface"),
        ("roberta", {}, r"embeddings mixes tokens .*`cumsum`"),  # A position depends on the pad tokens before it.
        ("lfm3", {}, "conv mixes tokens .*`conv1d`"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "a KV cache of its own kind"),
        ("gemma", {"use_bidirectional_attention": True}, "in both directions"),
        ("hrm_text", {"prefix_lm": True}, "in both directions"),
        slow("paligemma", {}, "in both directions"),
        slow("jetmoe", {}, "depends on the values of its tensors"),
        slow("ergo", {}, "experts of a kind that there is no kernel for"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, model_type, config, reason):
    name = type(write_decoder(tmp_path, model_type, **config)).__name__
    with pytest.raises(StartupError, match=f"{name} cannot be served through transformers: .*{reason}"):
        plan_for(tmp_path)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 80, "factor": 1.2}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama4_text", {"attention_chunk_size": 80}),
        ("olmo", {"rope_parameters": LONGROPE}),
        ("olmoe", {"sliding_window": 80, "num_hidden_layers": 1}),  # Only its KV cache has the window.
    ],
)
def test_the_context_ends_where_the_model_begins_to_compute_otherwise(tmp_path, model_type, config):
    model = write_decoder(tmp_path, model_type, **config)
    assert any("The context is at most 80 tokens" in note for note in plan_for(tmp_path)[0].notes)
    with pytest.raises(StartupError, match=r"Past 80 tokens, .* Lower --max-model-len"):
        plan_for(tmp_path, max_model_len=81)
    assert compare(tmp_path, model)[0] <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llava_next", "granite_docling"])
def test_a_vision_model_serves_text(model_type):
    assert try_architecture(model_type) == ("fallback", "")


def test_the_sweep_reports_a_wrong_lowering(monkeypatch):
    """The start's check sees the factor. Its prompts are too short for it to see the window."""
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "as_factor", lambda node: as_factor(node) and 1.01 * as_factor(node))
        assert try_architecture("cohere").kind == "disagrees"
    monkeypatch.setattr(lowering, "AttentionSpec", lambda *shape: AttentionSpec(*shape[:2], shape[2] and 12))
    monkeypatch.setattr(check, "_check_cache", lambda *_: None)
    monkeypatch.setattr(check, "_LENGTHS", (8, 6))
    assert try_architecture("ministral", model_impl="transformers").detail.startswith("a logprob differs")


@pytest.mark.parametrize(
    ("model_type", "prefix", "buffers"),
    [
        ("gpt_neox", "", ["gpt_neox.layers.0.attention." + each for each in (*MASKS, "rotary_emb.inv_freq")]),
        ("gptj", "", ["transformer.h.0.attn." + each for each in MASKS]),
        ("codegen", "", ["transformer.h.0.attn.causal_mask"]),
        ("opt", "model.", []),
    ],
)
def test_files_that_older_releases_wrote(tmp_path, model_type, prefix, buffers):
    """They hold masks and frequencies, or lack the base model's prefix."""
    model, file = write_decoder(tmp_path, model_type, num_hidden_layers=1), tmp_path / "model.safetensors"
    tensors = {name.removeprefix(prefix): each.clone() for name, each in load_file(file).items()}
    save_file(tensors | {name: torch.ones(1, 1, 4, 4, dtype=torch.bool) for name in buffers}, file)
    found = Rank(tmp_path, dtype="float32").logits([30, 40, 50])
    assert_close(found, model(torch.tensor([[30, 40, 50]])).logits[0], rtol=0, atol=1e-3)


def test_a_key_that_transformers_would_ignore_is_refused_if_someone_meant_it(tmp_path):
    write_decoder(tmp_path, "olmo", num_hidden_layers=1)
    with pytest.raises(StartupError, match="sets attn_logit_softcapping to 30, which Nybble does not apply"):
        plan_for(tmp_path, hf_overrides={"attn_logit_softcapping": 30})
    change_config(tmp_path, attn_logit_softcapping=30, rope_theta=5e5)
    plan_for(tmp_path)
    change_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(StartupError, match="sets attn_logit_softcapping to 30, which Nybble does not apply"):
        plan_for(tmp_path)
    plan_for(tmp_path, hf_overrides={"attn_logit_softcapping": None})


def test_a_native_family_that_the_fallback_refuses_is_pointed_to(tmp_path):
    write_decoder(tmp_path, "lfm2_moe")
    with pytest.raises(StartupError, match="Or leave out --model-impl"):
        plan_for(tmp_path, model_impl="transformers")


def test_an_old_buffer_is_passed_over_but_a_weight_that_the_model_lacks_is_refused(tmp_path):
    write_decoder(tmp_path, "gpt2", num_hidden_layers=1)
    edit(tmp_path, lambda _: {f"transformer.h.0.attn.{name}": torch.ones(1) for name in ("bias", "masked_bias")})
    plan_for(tmp_path)
    edit(tmp_path, lambda _: {"transformer.h.1.ln_1.weight": torch.ones(64)})
    with pytest.raises(StartupError, match=r"no place for tensor transformer\.h\.1\.ln_1"):
        plan_for(tmp_path)


def test_all_of_llama_is_lowered_onto_kernels(tmp_path):
    """That is why it is as fast as the native family."""
    write_decoder(tmp_path, "llama")
    _, model, _ = plan_for(tmp_path, model_impl="transformers")
    assert list(find_layers(model, PagedAttention))
    assert not [*find_layers(model, TorchOperations), *find_layers(model, SelectColumns)]


def test_an_encoder_decoder_is_not_taken_for_its_decoder(tmp_path):
    write_decoder(tmp_path, "bart")
    for name in "BartForConditionalGeneration", "BartModel":
        change_config(tmp_path, architectures=[name], is_encoder_decoder=True)
        with pytest.raises(StartupError, match=f"'{name}', which Nybble does not run"):
            plan_for(tmp_path)


def test_the_class_must_be_the_model_types_own(tmp_path):
    write_decoder(tmp_path, "exaone", num_hidden_layers=1)
    change_config(tmp_path, architectures=["ExaoneForCausalLM"])  # As it is published.
    assert plan_for(tmp_path)[0].family == "LlamaForCausalLM (transformers)"
    change_config(tmp_path, architectures=["EagleExaoneForCausalLM"])
    with pytest.raises(StartupError, match="'EagleExaoneForCausalLM', which Nybble does not run"):
        plan_for(tmp_path)
