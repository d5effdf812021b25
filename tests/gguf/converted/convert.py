"""Writes this folder's files: `python -m tests.gguf.converted.convert PATH_OF_LLAMA_CPP [CASE...]`."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.gguf.converted.cases import DECODERS, FOLDER, IMAGE, MARKS, MESSAGES, POOLERS, TOKENS, VISION
from tests.support.checkpoints import write_pooling, write_tiny
from tests.support.draft_heads import Mtp
from tests.support.families import FAMILIES, GEMMA4_SIZES
from tests.support.pooling import write_json
from tests.support.tiny_tokenizer import write_tokenizer
from tests.support.vision import VisionOracle

# The converter would read these otherwise than transformers saves them.
UNSTATED = ("layer_types", "layers_block_type", "time_step_limit", "num_nextn_predict_layers")


def convert(folder, path, *, mmproj=False, vocabulary=False, mtp=False, **options):
    """Only the vocabulary step is replaced, since the converter knows tokenizers by a list of published ones."""
    import conversion
    import gguf

    kind = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
    architecture = conversion.get_model_architecture(conversion.ModelBase.load_hparams(folder, False), kind)
    base = conversion.get_model_class(architecture, mmproj=mmproj)
    base = getattr(base, "Ministral3Model", base)  # Mistral 3's class hands all of its work to this one.

    class Converter(base):
        model_arch, no_mtp = base.model_arch, not mtp

        def set_vocab(self):
            self._set_vocab_gpt2() if vocabulary else self._set_vocab_none()

        def get_vocab_base_pre(self, tokenizer):
            return "gpt-2"

    path.parent.mkdir(exist_ok=True)
    Converter(folder, gguf.LlamaFileType.MOSTLY_BF16, path, eager=True, model_name="Tiny", **options).write()


def state_defaults(folder, model):
    """Published configs state their defaults, and the converter counts on that."""

    def plain(config):
        return {key: value for key, value in config.items() if not isinstance(value, dict | None)}

    config, whole = json.loads((folder / "config.json").read_text()), model.config.to_dict()
    config = {key: value for key, value in plain(whole).items() if key not in UNSTATED} | config
    if "vision_config" in config:
        config["vision_config"] = plain(whole["vision_config"]) | config["vision_config"]
    write_json(folder / "config.json", config)


def decoder(folder, name):
    family, config, options = DECODERS[name]
    model = write_tiny(folder, family, **config)
    state_defaults(folder, model)
    expected = {name: model(torch.tensor([TOKENS])).logits[0]}
    if options.get("mtp"):
        head = Mtp(model, folder, family, **config)
        expected[f"{name}.draft"] = head.draft_logits(TOKENS, [])
        if not head.is_qwen:
            stated = json.loads((folder / "config.json").read_text())
            write_json(folder / "config.json", stated | {"num_nextn_predict_layers": 1})
    convert(folder, FOLDER / f"{name}.gguf", **options)
    return expected


def pooler(folder, name):
    architecture, config, method = POOLERS[name]
    model = write_pooling(folder, architecture, **config)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    write_tokenizer(folder, config["vocab_size"])
    modules, dense = [{"type": "Pooling", "path": "1_Pooling"}], torch.nn.Sequential()
    if architecture == "Gemma3TextModel":
        torch.manual_seed(0)
        for path, sizes in ("2_Dense", (config["hidden_size"], 40)), ("3_Dense", (40, config["hidden_size"])):
            modules.append({"type": "Dense", "path": path})
            dense.append(torch.nn.Linear(*sizes, bias=False).requires_grad_(False).bfloat16().float())
            write_json(folder / path / "config.json", dict(zip(["in_features", "out_features"], sizes, strict=True)))
            save_file({"linear.weight": dense[-1].weight}, folder / path / "model.safetensors")
    if method in ("cls", "mean", "lasttoken"):
        write_json(folder / "modules.json", modules)
        write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": method})
    if method == "yes":
        (folder / "README.md").write_text("# Qwen3-Reranker")
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["yes"], vocabulary["no"] = yes, no = vocabulary.pop("~"), vocabulary.pop("^")
        write_json(folder / "tokenizer.json", tokenizer)
    convert(folder, FOLDER / f"{name}.gguf", vocabulary=True, sentence_transformers_dense_modules=True)
    output = model(torch.tensor([TOKENS]))[0][0]
    if method == "yes":
        return {name: output[-1, [yes, no]].softmax(0)[:1]}
    if method == "classifier":
        return {name: output.sigmoid() if len(output) == 1 else output.softmax(0)}
    vector = dense({"cls": output[0], "mean": output.mean(0), "lasttoken": output[-1]}[method])
    return {name: vector / vector.norm()}


def write_vision_source(folder, name):
    config, processor = VISION[name]
    model = write_tiny(folder, name, **config)
    write_json(folder / "preprocessor_config.json", (FAMILIES | GEMMA4_SIZES)[name].processor | processor)
    return model


def vision(folder, name):
    model = write_vision_source(folder, name)
    state_defaults(folder, model)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | json.loads((folder / "chat_template.json").read_text()))
    oracle = VisionOracle(folder, model)
    for path in *folder.glob("tokenizer*.json"), folder / "chat_template.json":
        for own, published in MARKS.get(name.partition("_")[0], {}).items():
            path.write_text(path.read_text().replace(f"<|{own}|>", published))
    convert(folder, FOLDER / name / "model.gguf", vocabulary=True)
    convert(folder, FOLDER / name / "mmproj.gguf", mmproj=True)
    budget = {"max_soft_tokens": 70} if "gemma4" in name else {}  # Its table of positions allows no more.
    inputs = oracle.inputs(MESSAGES, [IMAGE], **budget)
    return {
        f"{name}.prompt": inputs["input_ids"][0].short(),
        f"{name}.logprobs": oracle.logprobs(inputs)[-1],
        f"{name}.text": model(input_ids=torch.tensor([TOKENS])).logits[0, -1],
    }


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    wanted = sys.argv[2:]
    expected = load_file(FOLDER / "expected.safetensors") if wanted else {}
    expected = {name: each.clone() for name, each in expected.items()}  # They were views of that file.
    for write, names in (decoder, DECODERS), (pooler, POOLERS), (vision, VISION):
        for each in (name for name in names if name in (wanted or names)):
            with tempfile.TemporaryDirectory() as scratch:
                expected |= write(Path(scratch), each)
    save_file({name: each.clone() for name, each in expected.items()}, FOLDER / "expected.safetensors")
