"""A small byte-level BPE tokenizer with a ChatML template."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_OF_TEXT, TURN_START, TURN_END = 0, 1, 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD, SMOL_IMAGE = range(3, 8)
VISION_TOKENS = [
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
]
PIXTRAL_TOKENS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]  # The first has the id 10, as in Mistral's vocabulary.
CORPUS = """system user assistant. Hello, world! The quick brown fox jumps over the lazy dog.
Once upon a time there was a little model that answered every question with another question.
What is the capital of France? Please count from one to ten, and then write a short story about the weather.
Numbers, letters and spaces become tokens; tokens become vectors; vectors become the next token."""


def write_tokenizer(folder, vocabulary_size, placeholders=None):
    """Has at most 384 tokens, so a larger model has ids without text, as real ones do.

    `placeholders` is what a vision model's template writes for each type of part.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    marks = VISION_TOKENS + PIXTRAL_TOKENS * (placeholders["image"] in PIXTRAL_TOKENS) if placeholders else []
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocabulary_size, 384),
        special_tokens=SPECIAL_TOKENS + marks,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[TURN_END],
        "pad_token": SPECIAL_TOKENS[END_OF_TEXT],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if placeholders:  # Like SmolVLM's, this template finds no text in a plain string.
        media = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in placeholders.items())
        parts = "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}" + media
        template = CHAT_TEMPLATE.replace("{{ message.content }}", parts + "{% endif %}{% endfor %}")
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
