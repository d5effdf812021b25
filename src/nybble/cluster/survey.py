"""What a rank finds where it runs."""

import torch
from msgspec.structs import replace

from nybble.backends import host
from nybble.backends.cuda import driver
from nybble.core.devices import Card, Device, Host
from nybble.core.errors import StartupError
from nybble.core.settings import Settings


def survey(settings: Settings) -> Host:
    """This host, with the cards that the settings leave to choose from."""
    cards = driver.visible_cards() if settings.device_kind in (None, "cuda") else []
    if settings.device_kind == "cuda" and not cards:
        raise StartupError(
            "--device cuda finds no card. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
            if torch.version.cuda
            else f"--device cuda needs a CUDA build of PyTorch, and this is {torch.__version__}. Install one, or use "
            "--device cpu."
        )
    return replace(
        host.describe(), cards=_named(cards, settings.device_ids) if cards and settings.device_ids else cards
    )


def measured(device: Device) -> Device:
    return replace(device, free_bytes=driver.free_bytes(device.card)) if device.card else device


def _named(cards: list[Card], device_ids: str) -> list[Card]:
    numbers = [int(word) for word in device_ids.split(",")]
    if max(numbers) >= len(cards) or len(set(numbers)) < len(numbers):
        raise StartupError(f"--device-ids is {device_ids}. Name different cards, from 0 to {len(cards) - 1}.")
    return [cards[number] for number in numbers]
