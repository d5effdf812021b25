"""Tiny MTP and EAGLE-3 heads, built from transformers' layers, and saved as each kind is published."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from tests.support.checkpoints import write_tiny
from tests.support.families import FAMILIES, RELATIVES

ONE_LAYER = {"layer_types": ["full_attention"], "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}


class Head(nn.Module):
    """`forward` takes hidden states and the tokens after them, and returns its own states and the target's logits."""

    def __init__(self, target):
        super().__init__()
        self.target = lambda: target  # Not a part of this module.

    def draft_logits(self, tokens, draft):
        """The logits for the token after a sequence's tokens and a draft."""
        states = self.read_target(tokens[:-1])
        for length in range(len(draft) + 1):
            own, logits = self(states, torch.tensor([tokens[1:] + draft[:length]]))
            states = torch.cat([states, own[:, -1:]], 1)
        return logits[0, -1]

    def learn(self, sequences, steps=40):
        optimizer = torch.optim.Adam(self.requires_grad_(True).parameters(), 4e-3)
        tokens = torch.tensor(sequences)
        with torch.enable_grad():
            for _ in range(steps):
                _, logits = self(self.read_target(*(each[:-2] for each in sequences)), tokens[:, 1:-1])
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits.clamp(min=-50).mT, tokens[:, 2:]).backward()
                optimizer.step()
        self.requires_grad_(False)

    def _run_target(self, sequences):
        return self.target().get_decoder()(torch.tensor(sequences), output_hidden_states=True, use_cache=False)

    def _randomize(self, modules):
        generator = torch.Generator().manual_seed(2)
        for parameter in (each for module in modules for each in module.parameters()):
            noise = torch.randn(parameter.shape, generator=generator)
            new = parameter + 0.2 * noise if parameter.ndim == 1 else noise / parameter.shape[1] ** 0.5
            parameter.data = new.detach().bfloat16().float()
        self.eval().requires_grad_(False)


class Mtp(Head):
    """Its layer and last norm are those of a model of one layer, which `write_tiny` stores in any format."""

    def __init__(self, target, folder, family, weight_format="float", **config):
        super().__init__(target)
        kind = (FAMILIES | RELATIVES)[family]
        changes = {
            key: value for key, value in ONE_LAYER.items() if key in kind.config | (kind.text_config or {}) | config
        }
        config |= changes | {"num_hidden_layers": 1} | ({} if "qwen" in family else {"first_k_dense_replace": 0})
        if family == "nemotron_h":
            config |= {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}
        if kind.text_config:
            config = {"text_config": target.config.text_config.to_dict() | config}
        self.decoder = write_tiny(folder / "donor", family, weight_format, seed=1, **config).get_decoder()
        self.folder, self.family, size = folder, family, self.decoder.config.hidden_size
        norm = type(self.last_norm)
        eps = getattr(self.decoder.config, "layer_norm_epsilon", None) or self.decoder.config.rms_norm_eps
        self.enorm, self.hnorm, self.eh_proj = norm(size, eps), norm(size, eps), nn.Linear(2 * size, size, bias=False)
        self._randomize([self.enorm, self.hnorm, self.eh_proj])
        self.save()

    @property
    def last_norm(self):
        return self.decoder.norm_f if self.family == "nemotron_h" else self.decoder.norm

    def read_target(self, *sequences):
        return self._run_target(sequences).last_hidden_state

    def forward(self, states, tokens, positions=None):
        both = torch.cat([self.enorm(self.target().get_input_embeddings()(tokens)), self.hnorm(states)], -1)
        own = self.decoder(inputs_embeds=self.eh_proj(both), position_ids=positions, use_cache=False).last_hidden_state
        return own, self.target().lm_head(own)

    def learn(self, sequences):
        super().learn(sequences)
        self.save({f"model.{name}": each for name, each in self.decoder.state_dict().items()})

    def save(self, layer=None):
        path = self.folder / "model.safetensors"
        layer = layer or load_file(self.folder / "donor/model.safetensors")
        extra = f"model.layers.{self.target().get_decoder().config.num_hidden_layers}."
        own, prefix = ".layers.0.", extra
        names = [extra + each for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        if "qwen" in self.family:
            prefix = "mtp.layers.0."
            names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        if self.family == "nemotron_h":
            own, prefix = ".layers.", "mtp.layers."
            names = [f"mtp.layers.{each}" for each in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")]
        modules = self.enorm, self.hnorm, self.eh_proj, self.last_norm
        tensors = {f"{name}.weight": module.weight.data for name, module in zip(names, modules, strict=True)}
        tensors |= {prefix + name.partition(own)[2]: layer[name] for name in layer if own in name}
        save_file({name: each.clone() for name, each in (load_file(path) | tensors).items()}, path)


class Eagle3(Head):
    """With `speculators`, it is in that library's layout, norms its residual, and has an embedding of its own.

    `norms` are the keys of its config that are true. If all tokens are `kept`, it has no LM head of its own.
    """

    def __init__(self, target, folder, *, speculators=False, kept=range(1, 384, 3), layers=None, norms=()):
        super().__init__(target)
        self.norms, self.shares_head = norms, len(kept) == target.config.vocab_size
        sizes, self.folder, self.speculators, self.kept = target.config, folder, speculators, torch.tensor(kept)
        depth, size = sizes.num_hidden_layers, sizes.hidden_size
        self.named_layers, self.tapped = layers, layers or [2, depth // 2, depth - 3]
        self.shape = {"hidden_size": size, "vocab_size": sizes.vocab_size, "num_hidden_layers": 1, "rope_theta": 500.0}
        self.shape |= {"intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
        config = LlamaConfig(**self.shape, attn_implementation="sdpa")
        self.midlayer, self.rotary = llama.LlamaDecoderLayer(config, 0), llama.LlamaRotaryEmbedding(config)
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(size), llama.LlamaRMSNorm(size)
        for name, heads in ("q_proj", 2), ("k_proj", 1), ("v_proj", 1):
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, 32 * heads, bias=False))
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.lm_head = None if self.shares_head else nn.Linear(size, len(kept), bias=False)
        self.input_norm = llama.LlamaRMSNorm(3 * size) if "norm_before_fc" in norms else nn.Identity()
        self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(size) if "fc_norm" in norms else nn.Identity() for _ in "abc")
        self.embed_tokens = nn.Embedding(sizes.vocab_size, size) if speculators else None
        self._randomize([self])
        self.save()

    def read_target(self, *sequences):
        inputs = self._run_target(sequences).hidden_states
        each = [norm(inputs[layer]) for norm, layer in zip(self.fc_norm, self.tapped, strict=True)]
        return self.fc(self.input_norm(torch.cat(each, -1)))

    def forward(self, states, tokens):
        layer, embedded = self.midlayer, (self.embed_tokens or self.target().get_input_embeddings())(tokens)
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)
        cos_sin = self.rotary(states, torch.arange(tokens.shape[1])[None])
        own = layer.self_attn(both, position_embeddings=cos_sin, attention_mask=None)[0]
        own = own + (layer.hidden_norm(states) if self.speculators else states)
        own = own + layer.mlp(layer.post_attention_layernorm(own))
        logits = torch.full((*tokens.shape, self.shape["vocab_size"]), -torch.inf)
        logits = logits.index_copy(2, self.kept, (self.lm_head or self.target().lm_head)(self.norm(own)))
        return self.norm(own) if "norm_output" in self.norms else own, logits

    def learn(self, sequences):
        super().learn(sequences)
        self.save()

    def save(self):
        is_kept = torch.isin(torch.arange(self.shape["vocab_size"]), self.kept)
        tensors = self.state_dict() | {"d2t": self.kept - torch.arange(len(self.kept)), "t2d": is_kept}
        config = {"draft_vocab_size": len(self.kept)} | dict.fromkeys(self.norms, True)
        if self.speculators:
            tensors = {name.replace("midlayer.", "layers.0."): each for name, each in tensors.items()}
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": self.shape | {"model_type": "llama"}, "norm_before_residual": True}
            config |= {"eagle_aux_hidden_state_layer_ids": self.named_layers, "target_hidden_size": None}
        else:
            config |= self.shape | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
            if self.named_layers:  # SpecForge names the layers whose outputs it reads.
                config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [each - 1 for each in self.named_layers]}
        self.folder.mkdir(exist_ok=True)
        save_file(tensors, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(config))
