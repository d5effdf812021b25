"""What speed costs in accuracy when a real model reads a page. The tokens are the float model's own answer.

`make test-slow` scores one page. `make test-quantized` scores three with each model, and prints the manual's figures.
"""

import random
import textwrap
from pydoc_data.topics import topics

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from nybble.core.batch import NO_TOKEN
from tests.support.hub import DOCLING, SMOLVLM, downloaded
from tests.support.ranks import Rank, mean_kl

QUESTIONS = {SMOLVLM: "Transcribe the text in this picture.", DOCLING: "Convert this page to docling."}
HEADINGS, PLACES = ["Port", "Ships", "Tonnes", "Change"], ["Oslo", "Lima", "Perth", "Cork", "Busan", "Accra", "Split"]


def page(topic):
    """A title, a paragraph and a table. It makes two tiles, and a third of the whole."""
    image, choose = Image.new("RGB", (1024, 512), "white"), random.Random(topic)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(22)
    pen.text((50, 20), "Harbour traffic", "black", ImageFont.load_default(34))
    pen.text((50, 80), textwrap.fill(" ".join(topics[topic].split()[5:35]), 85), "black", font)
    rows = [[place, *(f"{choose.uniform(1, 900):.1f}" for _ in range(3))] for place in choose.sample(PLACES, 5)]
    for top, row in zip(range(200, 512, 46), [HEADINGS, *rows], strict=False):
        for left, cell in zip(range(50, 930, 220), row, strict=True):
            pen.rectangle((left, top, left + 220, top + 46), outline="black")
            pen.text((left + 10, top + 10), cell, "black", font)
    return image


def float_answers(name, pages):
    """From transformers, for each page: its tiles and features, all the tokens, and the logits of the answer."""
    folder = downloaded(name)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokenizer, content = AutoTokenizer.from_pretrained(folder), [{"type": "text", "text": QUESTIONS[name]}]
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=64)
    messages = [{"role": "user", "content": [{"type": "image"}, *content]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    features = []
    model.model.connector.register_forward_hook(lambda _, __, output: features.append(output.flatten(0, 1)[:, None]))
    for image in pages:
        inputs = processor(text=text, images=[[image]], size={"longest_edge": 1024}, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=256, **options)
        tokens = [NO_TOKEN if id == model.config.image_token_id else id for id in output.sequences[0, :-1].tolist()]
        yield inputs.pixel_values[0].permute(0, 2, 3, 1), features.pop(), tokens, torch.cat(output.logits)


def logits(decoder, features, tokens, count):
    return decoder.model.lm_head(decoder.hidden(tokens, features)[-count:])


@pytest.mark.parametrize(
    ("name", "subjects"),
    [
        pytest.param(SMOLVLM, ["truth"], marks=pytest.mark.slow, id="part"),
        pytest.param(SMOLVLM, ["truth", "while", "assert"], marks=pytest.mark.quantized, id="smolvlm"),
        pytest.param(DOCLING, ["truth", "while", "assert"], marks=pytest.mark.quantized, id="docling"),
    ],
)
def test_divergence_of_int8_on_a_page(name, subjects):
    fast, exact = (Rank(downloaded(name), quantization="int8", dtype=dtype) for dtype in ("auto", "float32"))
    floats, found = Rank(downloaded(name), dtype="float32"), []
    for tiles, features, tokens, truth in float_answers(name, map(page, subjects)):
        seen = torch.cat([fast.model.visual(tile[None]) for tile in tiles])
        runs = (fast, seen), (exact, features), (floats, seen)
        found.append([truth, *(logits(*run, tokens, len(truth)) for run in runs)])
    truth, from_fast, from_exact, from_encoder = map(torch.cat, zip(*found, strict=True))
    whole, kernels, encoder = mean_kl(from_fast, truth), mean_kl(from_fast, from_exact), mean_kl(from_encoder, truth)
    print(f"{name}, {len(truth)} tokens: KL {whole:.3g}; the kernels' part {kernels:.3g}, the encoder's {encoder:.3g}")
    assert whole < 0.01
    assert kernels < 0.005
    assert encoder < 1e-4
