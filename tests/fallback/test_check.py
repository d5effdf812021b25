"""The start's comparison of the compiled program with transformers' unmodified code."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import gelu
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP
from transformers.models.starcoder2 import modeling_starcoder2

from nybble.core.errors import StartupError
from nybble.models.fallback import check, llama4, lowering, patterns
from tests.support.decoders import change_config, write_decoder
from tests.support.ranks import plan_for

DIFFERS = r"its logits with paged attention differ from transformers' by \d"


def changed(function, change):
    return lambda *arguments, **keywords: change(function(*arguments, **keywords))


def slower_rope(found):
    return found and (found[0], found[1]._replace(frequencies=tuple(0.9 * each for each in found[1].frequencies)))


@pytest.mark.parametrize(
    ("model_type", "module", "name", "change"),
    [
        ("starcoder2", patterns, "find_rope", slower_rope),
        ("starcoder2", lowering, "as_product", lambda found: found and found._replace(has_bias=False)),
        ("cohere", lowering, "as_factor", lambda factor: factor and 1.01 * factor),
        ("llama4_text", llama4, "_mix", lambda results: (1.01 * results[0], results[1])),
    ],
    ids=["RoPE", "bias", "factor", "experts"],
)
def test_a_wrong_lowering_is_refused(tmp_path, monkeypatch, model_type, module, name, change):
    write_decoder(tmp_path, model_type)
    monkeypatch.setattr(module, name, changed(getattr(module, name), change))
    with pytest.raises(StartupError, match=DIFFERS):
        plan_for(tmp_path)


def test_attention_that_does_more_than_its_interface_says_is_refused(tmp_path, monkeypatch):
    write_decoder(tmp_path, "starcoder2", num_hidden_layers=1)
    doubled = changed(modeling_starcoder2.eager_attention_forward, lambda results: (2 * results[0], None))
    monkeypatch.setattr(modeling_starcoder2, "eager_attention_forward", doubled)
    with pytest.raises(StartupError, match=DIFFERS):
        plan_for(tmp_path)


def test_mixing_that_a_short_prompt_would_not_show_is_refused(tmp_path, monkeypatch):
    write_decoder(tmp_path, "olmo2", num_hidden_layers=1)
    monkeypatch.setattr(Olmo2MLP, "forward", changed(Olmo2MLP.forward, lambda y: y + 1e-9 * y.mean(1, keepdim=True)))
    with pytest.raises(StartupError, match=r"mlp mixes tokens .*`mean`"):
        plan_for(tmp_path)


def test_parts_that_differ_only_in_an_option_are_told_apart(tmp_path, monkeypatch):
    """The two forms of GELU are closer than the check's tolerance."""

    def forward(mlp, x):
        exact, approximate = gelu(mlp.gate_proj(x)), gelu(mlp.up_proj(x), approximate="tanh")
        return mlp.down_proj(exact + approximate)

    write_decoder(tmp_path, "olmo2", num_hidden_layers=1)
    monkeypatch.setattr(Olmo2MLP, "forward", forward)
    found, activate = set(), lowering.Lowering.activate
    monkeypatch.setattr(lowering.Lowering, "activate", lambda *given: found.add(given[-1]) or activate(*given))
    plan_for(tmp_path)
    assert found == {"gelu", "gelu_tanh"}


def test_a_loop_over_the_tokens_is_refused_without_being_traced_to_its_end(tmp_path, monkeypatch):
    write_decoder(tmp_path, "olmo2", num_hidden_layers=1, max_position_embeddings=10**7)
    looping = changed(Olmo2MLP.forward, lambda y: torch.stack([y[:, n] for n in range(y.shape[1])], 1))
    monkeypatch.setattr(Olmo2MLP, "forward", looping)
    with pytest.raises(StartupError, match="it loops over its tokens"):
        plan_for(tmp_path)


def test_the_check_multiplies_no_more_for_a_deeper_model(tmp_path, monkeypatch):
    write_decoder(tmp_path, "cohere2")
    products, times = Counter(), check._LowRank.times

    def counted(matrix, x):
        products[layers] += 1
        return times(matrix, x)

    monkeypatch.setattr(check._LowRank, "times", counted)
    for layers in 2, 8:
        kinds = ["sliding_attention", "full_attention"] * (layers // 2)
        change_config(tmp_path, num_hidden_layers=layers, layer_types=kinds)
        plan_for(tmp_path, load_format="dummy")
    # Two calls on each side, through the seven matrices of both kinds of layer, and the head.
    assert products[2] == products[8] == 4 * (2 * 7 + 1)
