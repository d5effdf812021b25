"""Divides each host's cores, memory and cards among the ranks that run on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nybble.backends.cuda.layout import OLDEST_CAPABILITY
from nybble.core.devices import Card, Device, Host, deal, holder
from nybble.core.errors import StartupError
from nybble.core.plan import Limits
from nybble.core.settings import Settings

MOST_THREADS = 1024


def divide_hosts(settings: Settings, hosts: Sequence[Host]) -> list[Device]:
    """Takes what each rank found of its host, and returns each rank's device. A card's memory is yet to be measured."""
    if (settings.threads or 0) > MOST_THREADS:
        raise StartupError(f"--threads is {settings.threads}, and the most is {MOST_THREADS}. Leave it out.")
    on_cards = settings.device_kind == "cuda" or all(host.cards for host in hosts)
    cards = _deal_cards(hosts) if on_cards else []
    kernels = _card_kernels(settings, cards) if on_cards else _common_kernels(settings, hosts)
    neighbours = defaultdict(list)
    for rank, host in enumerate(hosts):
        neighbours[host.name, host.boot].append(rank)
    devices = []
    for rank, host in enumerate(hosts):
        ranks = neighbours[host.name, host.boot]
        hand, hands = ranks.index(rank), len(ranks)
        cores, allowed = _cores_for(host, hand, hands), len(range(*deal(host.cores, hand, hands)))
        is_rationed = host.cores < sum(map(len, host.nodes))
        threads = settings.threads or max(1, min(len(cores), allowed) if is_rationed else len(cores))
        is_pinned = hands > 1 and threads <= len(cores) and not on_cards
        device = Device(
            kind="cuda" if on_cards else "cpu",
            kernels=kernels,
            card=cards[rank] if on_cards else None,
            threads=threads,
            processors=[processor for core in cores for processor in core] if is_pinned else [],
            host=host.name,
            free_bytes=0 if on_cards else min(hosts[other].free_bytes for other in ranks) // hands,
        )
        devices.append(device)
    return devices


def device_notes(settings: Settings, devices: Sequence[Device], limits: Limits) -> Iterator[str]:
    cards, has_fallen_back = (
        [each.card for each in devices if each.card],
        settings.kernels == "auto" and devices[0].is_reference,
    )
    if has_fallen_back and cards:
        oldest = min(cards, key=lambda card: card.capability)
        yield f"The {oldest.name} is older than Ampere, so the cards run the reference operations, which are slow."
    elif has_fallen_back:
        yield "A processor here has neither AVX2 nor AVX-512, so it runs the reference kernels, which are slow."
    if devices[0].kind == "cuda":
        yield (
            "The CUDA back end has not yet run on a real card: it was tested with Triton's interpreter and compiler. "
            "Each start checks its kernels against the reference. Please report what you find."
        )
    elif settings.device_ids:
        yield "--device-ids has no effect: it chooses among NVIDIA cards."
    if settings.async_scheduling and not limits.runs_ahead:
        yield "--async-scheduling has no effect on a CPU or in a pipeline."


def _deal_cards(hosts: Sequence[Host]) -> list[Card]:
    """Each rank takes the first card that it sees and that no rank before it has taken."""
    cards: list[Card] = []
    taken: set[tuple[str, str, str]] = set()
    for host in hosts:
        card = next((card for card in host.cards if (host.name, host.boot, card.identity) not in taken), None)
        if card is None:
            ranks = sum((each.name, each.boot) == (host.name, host.boot) for each in hosts)
            raise StartupError(
                f"{ranks} ranks need a card each, and {host.name} has {len(host.cards)} for them. Lower the parallel "
                "sizes, check CUDA_VISIBLE_DEVICES and --device-ids, or use --device cpu."
            )
        taken.add((host.name, host.boot, card.identity))
        cards.append(card)
    return cards


def _card_kernels(settings: Settings, cards: Sequence[Card]) -> str:
    """The ranks add up each other's activations, so all must have them in one type."""
    is_old = any(card.capability < OLDEST_CAPABILITY for card in cards)
    return "reference" if is_old or settings.kernels == "reference" else "triton"


def _cores_for(host: Host, hand: int, hands: int) -> list[list[int]]:
    """Whole NUMA nodes, or a part of exactly one. With fewer cores than ranks there, none: the system shares them."""
    if hands <= len(host.nodes):
        return [core for node in host.nodes[slice(*deal(len(host.nodes), hand, hands))] for core in node]
    node, (first, stop) = holder(hand, hands, len(host.nodes))
    cores = host.nodes[node]
    return cores[slice(*deal(len(cores), hand - first, stop - first))] if len(cores) >= stop - first else []


def _common_kernels(settings: Settings, hosts: Sequence[Host]) -> str:
    """Each shard routes tokens to experts by itself, so all must compute the same bits."""
    offered = [name for name in hosts[0].instruction_sets if all(name in host.instruction_sets for host in hosts)]
    offered.append("reference")
    if settings.kernels == "auto":
        return offered[0]
    if settings.kernels not in offered:
        raise StartupError(
            f"A processor here cannot run --kernels {settings.kernels}. Leave the flag out, or choose from: "
            f"{', '.join(offered)}."
        )
    return settings.kernels
