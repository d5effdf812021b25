"""Encodes pictures, and keeps their features until the scheduler evicts them."""

import logging

import torch
from torch import Tensor

from nybble.core.pictures import Picture
from nybble.core.step import Step
from nybble.layers.vision import Tower

logger = logging.getLogger(__name__)


class Encoder:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self.features: dict[bytes, Tensor] = {}  # A picture whose encoding failed has none.

    def run(self, step: Step) -> None:
        for key in step.evicted:
            self.features.pop(key, None)
        for picture in step.encoded:
            try:
                self.features[picture.key] = self._encode(picture)
            except Exception:  # Most likely for lack of memory. It ends the requests that show this picture.
                logger.exception("Encoding a picture failed")

    def _encode(self, picture: Picture) -> Tensor:
        backend, colours = self._tower.backend, torch.frombuffer(bytearray(picture.pixels), dtype=torch.uint8)
        mean, deviation = backend.memory.upload(torch.tensor([picture.mean, picture.deviation], dtype=torch.float32))
        pixels = backend.memory.upload(colours).view(*picture.shape, 3).float().sub_(mean).div_(deviation)
        features = self._tower.forward(pixels.to(backend.dtype))
        if len(features) != picture.tokens:
            raise ValueError(f"a picture of shape {picture.shape} has {len(features)} tokens, not {picture.tokens}")
        return features
