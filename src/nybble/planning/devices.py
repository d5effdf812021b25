"""Divides each host's cores, memory and cards among the ranks that run on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nybble.backends.ascend.limits import has_operators
from nybble.backends.cuda.layout import OLDEST_CAPABILITY, TURING
from nybble.core.devices import VISIBLE_CARDS, Card, CardKind, Device, Host, Layout, deal, holder
from nybble.core.errors import StartupError
from nybble.core.plan import Limits
from nybble.core.settings import Settings

MOST_THREADS = 1024
_UNTRIED = {
    "cuda": "The CUDA back end has not yet run on a real card: it was tested with Triton's interpreter and compiler. "
    "Each start checks its kernels against the reference. Please report what you find.",
    "ascend": "The Ascend back end has been checked against the vendor's interface, and has not run on a card. Each "
    "start checks its operators against the reference. Please send us what `nybble check-kernels` prints.",
}


def divide_hosts(settings: Settings, hosts: Sequence[Host]) -> list[Device]:
    """Takes what each rank found of its host, and returns each rank's device. A card's memory is yet to be measured."""
    if (settings.threads or 0) > MOST_THREADS:
        raise StartupError(f"--threads is {settings.threads}, and the most is {MOST_THREADS}. Leave it out.")
    on_cards = settings.device_kind not in (None, "cpu") or all(host.cards for host in hosts)
    cards = _deal_cards(hosts) if on_cards else []
    kernels = card_kernels(settings, cards[0].kind, cards) if on_cards else _common_kernels(settings, hosts)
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
            kind=cards[0].kind if on_cards else "cpu",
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
    kind, old = devices[0].kind, next((each.card for each in devices if each.card and _is_old(each.card)), None)
    if settings.kernels == "auto" and devices[0].is_reference:
        if old:
            verdict = "older than Ampere" if kind == "cuda" else "no Atlas A2 or A3"
            yield f"The {old.name} is {verdict}, so the cards run the reference operations, which are slow."
        elif kind == "ascend":
            yield "The vendor's operators have no float32, so the cards run the reference operations, which are slow."
        else:
            yield (
                "The processors run the reference kernels, which are slow. For the fast ones, all need AVX2, or all "
                "need Arm's dot-product extension and a C++ compiler when Nybble is installed."
            )
    if devices[0].kernels == "neon":
        yield "The NEON kernels have been tested only under emulation. Please tell us how they do on this processor."
    if kind in _UNTRIED:
        yield _UNTRIED[kind]
    elif settings.device_ids:
        yield "--device-ids has no effect: it chooses among cards."
    if settings.async_scheduling and not limits.runs_ahead:
        yield "--async-scheduling has no effect in a pipeline, with drafts, or on any device but an NVIDIA card."


def card_kernels(settings: Settings, kind: CardKind, cards: Sequence[Card]) -> str:
    """The ranks add up each other's activations, so all must have them in one type."""
    if settings.kernels == "reference" or any(map(_is_old, cards)):
        return "reference"
    if kind == "cuda":
        return "triton"
    return "reference" if settings.dtype in ("float", "float32") else "torch_npu"


def objection_to(card: Card) -> str | None:
    """Why a GPU cannot be used at all, and what to do about it."""
    named = f"The {card.name} (compute capability {card.capability / 10})"
    if card.kind == "cuda" and card.capability < TURING:
        return (
            f"{named} is too old: Nybble needs Turing (7.5) or later. Select a newer GPU with "
            f"{VISIBLE_CARDS['cuda']}, or use --device cpu."
        )
    if not card.has_code:
        return (
            f"{named} cannot run PyTorch {card.pytorch}, which has no code for it. Install a build of PyTorch for "
            f"this GPU, select another GPU with {VISIBLE_CARDS['cuda']}, or use --device cpu."
        )
    return None


def refuse_unlike_shards(layout: Layout, devices: Sequence[Device]) -> None:
    """For a model with experts. Each shard routes tokens by itself, so all must break a near tie the same way."""
    for rank, device in enumerate(devices):
        first = devices[rank - layout.place(rank).shard]
        if device.card and first.card and _arithmetic(device.card) != _arithmetic(first.card):
            one, other = (
                f"the {card.name} on {host} (PyTorch {card.pytorch})"
                for card, host in ((first.card, first.host), (device.card, device.host))
            )
            raise StartupError(
                f"--tensor-parallel-size joins {one} with {other}. They round differently, so they could send one "
                "token to different experts. Choose like devices with --device-ids (on Ray, by the nodes of the "
                "cluster) and give them one PyTorch, or split the model with --pipeline-parallel-size instead."
            )


def _arithmetic(card: Card) -> object:
    """What decides a result's last bits. A GPU's tiles and split sums follow these, and not its name or memory."""
    return card.pytorch, (card.capability, card.multiprocessors) if card.kind == "cuda" else card.name


def _is_old(card: Card) -> bool:
    return card.capability < OLDEST_CAPABILITY if card.kind == "cuda" else not has_operators(card.name)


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
                f"sizes, check {VISIBLE_CARDS[cards[0].kind]} and --device-ids, or use --device cpu."
            )
        if cards and card.kind != cards[0].kind:
            raise StartupError("The hosts have different kinds of card. Choose one with --device.")
        if objection := objection_to(card):
            raise StartupError(objection if len({each.name for each in hosts}) == 1 else f"On {host.name}: {objection}")
        taken.add((host.name, host.boot, card.identity))
        cards.append(card)
    return cards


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
