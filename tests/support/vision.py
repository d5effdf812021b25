"""What transformers makes of a conversation with images: its own image processors, then its own model."""

import base64
import importlib
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoTokenizer, Gemma3Processor, Gemma4Processor, Idefics3Processor
from transformers.models.pixtral import image_processing_pil_pixtral
from transformers.video_utils import VideoMetadata

from tests.support.media import image_file

IMAGE_PROCESSORS = {"qwen": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4", "mistral3": "Pixtral"}
GEMMA_TOKENS = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>", "image_token": "<|image_pad|>"}


def noise(width, height, seed=0):
    """Blotches, so that every patch differs and scaling matters."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def data_url(content, declared="image/png"):
    content = image_file(content) if isinstance(content, Image.Image) else content
    return f"data:{declared};base64,{base64.b64encode(content).decode()}"


def user(*contents):
    """A message of texts, images and ready parts, with each image as a data URL."""

    def part(content):
        if isinstance(content, Image.Image | bytes):
            return {"type": "image_url", "image_url": {"url": data_url(content)}}
        return {"type": "text", "text": content} if isinstance(content, str) else content

    return {"role": "user", "content": list(map(part, contents))}


def _pixtral_processor():
    """It imports one function from a module that needs torchvision, and the module for Pillow has that too."""
    sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral)
    return importlib.import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor


class VisionOracle:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.kind = next((kind for kind in IMAGE_PROCESSORS if model.config.model_type.startswith(kind)), "idefics3")
        self.tokenizer = AutoTokenizer.from_pretrained(
            folder, **({"extra_special_tokens": GEMMA_TOKENS} if "gemma" in self.kind else {})
        )
        self.template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        processor = getattr(transformers, f"{IMAGE_PROCESSORS.get(self.kind, 'Idefics3')}ImageProcessorPil")
        self.images = processor.from_pretrained(folder)

    def inputs(self, messages, images=(), frames=None, times=None, **options):
        """`frames` are one video's, at their final size, and evenly spaced in `times`."""
        text = self.tokenizer.apply_chat_template(
            json.loads(re.sub(r'"type": "(image|video)_url"', r'"type": "\1"', json.dumps(messages))),
            chat_template=self.template,
            add_generation_prompt=True,
            tokenize=False,
        )
        if self.kind not in ("qwen", "gemma4"):
            return dict(self._processor()(text=text, images=[list(images)], return_tensors="pt", **options))
        if self.kind == "gemma4":
            inputs, text = self._gemma4_inputs(text, list(images), frames, times, options)
        else:
            inputs = dict(self.images(list(images), return_tensors="pt", **options)) if images else {}
            counts = (int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", []))
            text = re.sub(r"<\|image_pad\|>", lambda found: found[0] * next(counts), text)
            if frames:
                text = self._add_video(inputs, text, frames, times)
        ids, config = self.tokenizer(text, return_tensors="pt").input_ids, self.model.config
        kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        return inputs | {"input_ids": ids, "mm_token_type_ids": kinds}

    def logprobs(self, inputs, output=()):
        """Row i is the distribution of the token after position i of the prompt and `output`."""
        more = torch.tensor([list(output)], dtype=torch.long)
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        for name, tail in ("input_ids", more), ("mm_token_type_ids", 0 * more), ("token_type_ids", 0 * more):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], tail], 1)
        self.model.model.rope_deltas = None
        if self.model.config.model_type == "gemma4_unified":
            # Left to itself, its forward pass also lets global layers see ahead, unlike its own masks for generation.
            embedded = self.model.get_input_embeddings()(inputs["input_ids"])
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, embedded, None, None, None, mm_token_type_ids=inputs["mm_token_type_ids"]
            )
        return self.model(**inputs).logits[0].log_softmax(1)

    def _processor(self):
        config, parts = self.model.config, (self.images, self.tokenizer)
        if self.kind == "gemma3":
            return Gemma3Processor(*parts, image_seq_length=config.mm_tokens_per_image)
        if self.kind == "mistral3":
            return _pixtral_processor()(*parts, config.vision_config.patch_size, config.spatial_merge_size)
        tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        return Idefics3Processor(*parts, image_seq_len=tokens)

    def _gemma4_inputs(self, text, images, frames, times, options):
        """Its whole processor needs torchvision, so its parts are called. Frames are processed as images."""
        marks, inputs = SimpleNamespace(**GEMMA_TOKENS, video_token="<|video_pad|>"), {}
        if self.model.config.model_type == "gemma4_unified":  # A token's pixels are one patch.
            options = options | {
                "patch_size": self.model.config.vision_config.model_patch_size,
                "pooling_kernel_size": 1,
            }
        if images:
            inputs = dict(self.images(images, return_tensors="pt", **options))
            texts = iter([Gemma4Processor.replace_image_token(marks, inputs, n) for n in range(len(images))])
            text = re.sub(re.escape(marks.image_token), lambda found: next(texts), text)
            del inputs["num_soft_tokens_per_image"]
        if frames:
            stills = self.images(frames, return_tensors="pt", **options)
            inputs |= {
                "pixel_values_videos": stills["pixel_values"],
                "video_position_ids": stills["image_position_ids"],
            }
            inputs["num_frames_per_video"] = torch.tensor([len(frames)])
            video = {"num_soft_tokens_per_video": stills["num_soft_tokens_per_image"]}
            video["video_metadata"] = [VideoMetadata(len(frames), fps=1, frames_indices=times)]
            text = text.replace(marks.video_token, Gemma4Processor.replace_video_token(marks, video, 0))
        return inputs, text

    def _add_video(self, inputs, text, frames, times):
        """transformers' video processors need torchvision, so each frame goes through its image processor."""
        stills = self.images(frames, do_resize=False, return_tensors="pt")
        pairs, (_, rows, columns) = len(frames) // 2, stills["image_grid_thw"][0].tolist()
        # A still's patch holds the same frame twice in each channel. A video's holds two neighbours.
        single = stills["pixel_values"].view(pairs, 2, rows * columns, 3, 2, -1)[..., 0, :]
        inputs["pixel_values_videos"] = single.permute(0, 2, 3, 1, 4).reshape(pairs * rows * columns, -1)
        inputs["video_grid_thw"] = torch.tensor([[pairs, rows, columns]])
        pad, tokens = "<|video_pad|>", rows * columns // 4
        if self.model.config.model_type == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([times[2] - times[0]])
        if not self.model.config.model_type.startswith("qwen3"):
            return text.replace(pad, pad * pairs * tokens)
        middles = ((first + second) / 2 for first, second in zip(times[::2], times[1::2], strict=True))
        timed = "".join(f"<{middle:.1f} seconds><|vision_start|>{pad * tokens}<|vision_end|>" for middle in middles)
        return text.replace(f"<|vision_start|>{pad}<|vision_end|>", timed)
