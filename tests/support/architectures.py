"""Serves a tiny model of every decoder architecture in the installed transformers, and compares it with that.

    python -m tests.support.architectures [--model-impl transformers] [MODEL_TYPE ...]

With neither option it rewrites docs/architectures.md. It fails if any architecture disagrees or crashes.
"""

import argparse
import copy
import logging
import random
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as DECODERS

from nybble.core.errors import StartupError
from tests.support.engines import request, run, start

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
VOCABULARY, LAYERS, WINDOW, CONTEXT = 256, 4, 8, 96
TOLERANCE = 2e-3  # On each logprob.

# A config's keys that match a pattern get its value, if they have a number by default. The first match counts.
_SIZES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|depth": LAYERS,
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|(word_)?embed(ding)?_(size|proj_dim)|(in|out)put_embedding_size": 64,
    r"\w*(key_value|kv)_heads|num_query_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r"\w*_heads?": 4,
    r"(qk_rope_head|rotary)_dim": 8,
    r"qk_head_dim": 24,
    r"\w*head_(dim|size)|kv_channels|d_head|mamba_d_head|mamba_headdim": 16,
    r"\w*lora_rank|\w*(d_state|state_size)|hidden_size_per_layer_input|laurel_rank|moe_latent_size": 16,
    r"\w*(intermediate|ffn|mlp)\w*_(size|dim)\w*|n_inner|dff|d_inner|lru_width": 96,
    r"\w*(experts_per_tok(en)?|top_?k_experts|moe_top_?k|moe_k)|top_k": 2,
    r"\w*shared_experts?|first_k_dense_replace|n_groups?|topk_group|mamba_n_groups": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*(sliding_window\w*|window_size)|local_attention|index_topk": WINDOW,
    r"(mamba_)?chunk_size": 16,
    r"max_(position_embeddings|target_positions|seq_len)|n_positions": CONTEXT,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_WITH_NO_DEFAULT = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_WITH_NO_DEFAULT |= {"n_shared_experts": 1, "vocab_size": VOCABULARY, "intermediate_size": 96, "is_decoder": True}
# What those rules do not get right.
_EXTRAS = {}


class Outcome(NamedTuple):
    kind: str  # native, fallback, refused, unbuildable, disagrees or crashes
    detail: str = ""


def tiny_settings(config):
    """The arguments for a small config like this one. Lists by layer are cut, and keep each kind of layer."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for key, declared in type(config).__dataclass_fields__.items():
        value = vars(config).get(key)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type} | tiny_settings(value)
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            settings[key] = 3 + len(settings) % 16 if isinstance(value, list) or value > 19 else value
        elif isinstance(value, list | tuple) and len(value) == depth and len(value) > LAYERS:
            kinds = list({str(each): each for each in value}.values())
            settings[key] = [size] * LAYERS if size else (kinds * LAYERS)[:LAYERS]
        elif type(value) is int and value > 0 and size is not None:
            is_derived = declared.default is None and key not in _WITH_NO_DEFAULT and key.endswith(("_dim", "_size"))
            settings[key] = None if is_derived and "head" in key else size
        elif not value and key in _WITH_NO_DEFAULT:
            settings[key] = _WITH_NO_DEFAULT[key]
    if "kv_lora_rank" in settings:  # Latent attention has a key for each head.
        settings |= {"num_key_value_heads": 4, **({"head_dim": 8} if "head_dim" in settings else {})}
    return settings | _EXTRAS.get(config.model_type, {})


def tiny_model(model_type, **overrides):
    """Its weights, norms and biases are large enough that any of them shows in the logits."""
    kind, settings = getattr(transformers, DECODERS[model_type]), CONFIG_MAPPING[model_type]
    config = settings(**copy.deepcopy(tiny_settings(settings()) | overrides))
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        size = sum(each.numel() for each in kind._from_config(copy.deepcopy(config), **options).parameters())
    if size > 30e6:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind._from_config(config, **options).eval().requires_grad_(False)
        tensors = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        for name, tensor in tensors.values():
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            if not tensor.is_floating_point() or (is_buffer and tensor.ndim > 1):
                continue
            if name.endswith("bias") or tensor.ndim < 2 or "norm" in name:
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(std=1.2 / 64**0.5 if tensor.shape[-1] > 8 else 0.4)
    return model


def compare(folder, model, **options):
    """Serves prompts together and in chunks, and then again from the prefix cache. Returns the largest error."""
    draw = random.Random(0)
    prompts = [draw.choices(range(20, VOCABULARY), k=length) for length in (45, 3, 22)]
    options = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 4} | options
    engine = start(folder, threads=1, max_model_len=CONTEXT - 16, **options)
    try:
        cold, _ = run(engine, [request(n, each, max_tokens=4, logprobs=8) for n, each in enumerate(prompts)])
        prompts.append(prompts[0] + draw.choices(range(20, VOCABULARY), k=9))
        warm, _ = run(engine, [request(9, prompts[-1], max_tokens=4, logprobs=8)])
    finally:
        engine.close()
    assert warm[0].cached_tokens > 2 * WINDOW
    error = 0
    for prompt, answer in zip(prompts, cold + warm, strict=True):
        assert len(answer.token_ids) == 4, answer.fault
        logits = model(input_ids=torch.tensor([prompt + answer.token_ids[:-1]]), use_cache=False).logits[0, -4:]
        for found, expected in zip(answer.logprobs, logits.log_softmax(1), strict=True):
            error = max(error, float((torch.tensor(found.top_logprobs) - expected[found.top_ids]).abs().nan_to_num(9).max()))
    return error, engine.ready.plan


def try_architecture(model_type, **options):
    try:
        model = tiny_model(model_type)
        model(input_ids=torch.arange(20, 70)[None], use_cache=False).logits
    except Exception as error:
        return Outcome("unbuildable", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
            error, plan = compare(folder, model, **options)
        except StartupError as error:
            return Outcome("refused", str(error))
        except Exception:
            return Outcome("crashes", traceback.format_exc(-4))
    if not error <= TOLERANCE:
        return Outcome("disagrees", f"a logprob differs by {error:.4f}")
    return Outcome("fallback" if "transformers" in plan.family else "native")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--model-impl", default="auto")
    arguments, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    for name in arguments.model_types or sorted(DECODERS):
        outcomes[name] = outcome = try_architecture(name, model_impl=arguments.model_impl)
        print(f"{name}: {outcome.kind} {outcome.detail}", flush=True)
    kinds = [outcome.kind for outcome in outcomes.values()]
    print(", ".join(f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds))))
    sys.exit("disagrees" in kinds or "crashes" in kinds)


if __name__ == "__main__":
    main()
