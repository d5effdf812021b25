"""Prompts that are new each time, so that no cache helps."""

import base64
import io
import random
from dataclasses import dataclass
from typing import Any

from PIL import Image

from nybble.bench.workloads import Workload

_BLOTCHES = 32  # A side. Pure noise would make a JPEG far larger than a photo's.


@dataclass(frozen=True)
class Prompt:
    route: str
    fields: dict[str, Any]
    tokens: int  # The fewest that the server may count.


def draw_prompt(workload: Workload, token_ids: range) -> Prompt:
    if not workload.picture_side:
        tokens = workload.input_len
        return Prompt("/v1/completions", {"prompt": random.choices(token_ids, k=tokens)}, tokens)
    picture, file = Image.frombytes("RGB", (_BLOTCHES,) * 2, random.randbytes(3 * _BLOTCHES**2)), io.BytesIO()
    picture.resize((workload.picture_side,) * 2).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this picture?"}]
    return Prompt("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}, 1)
