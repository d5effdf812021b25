"""Hosts and devices, and how ranks are arranged on them."""

from typing import Literal, NamedTuple

from msgspec import Struct

GpuKind = Literal["cuda", "ascend"]
DeviceKind = Literal["cpu", GpuKind]

# For our own processes. Otherwise `import torch` loads torch_npu, and fails with it if the toolkit is missing.
WITHOUT_PLUG_INS = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
Span = tuple[int, int]  # [start, stop)


def split_evenly(units: int, rank: int, ranks: int) -> Span:
    """One rank's run of units, as even as can be: 231 units over 2 ranks are 116 and 115."""
    size, larger = divmod(units, ranks)
    start = rank * size + min(rank, larger)
    return start, start + size + (rank < larger)


def owner_of(unit: int, units: int, ranks: int) -> tuple[int, Span]:
    """The rank that `split_evenly` gives a unit to, and that rank's whole run."""
    runs = (split_evenly(units, rank, ranks) for rank in range(ranks))
    return next((rank, run) for rank, run in enumerate(runs) if unit < run[1])


class Place(NamedTuple):
    """A rank's index in data, pipeline and tensor parallelism."""

    replica: int
    stage: int
    shard: int


class ParallelLayout(Struct, frozen=True, kw_only=True):
    """The parallel sizes. A replica is a whole model, a stage a run of its layers, and a shard a part of those."""

    replicas: int = 1
    stages: int = 1
    shards: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.stages * self.shards

    def place(self, rank: int) -> Place:
        """A rank's place. Shards talk the most, so they are neighbours, and share a host or a NUMA node."""
        rest, shard = divmod(rank, self.shards)
        return Place(*divmod(rest, self.stages), shard)

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.stages * self.shards, (replica + 1) * self.stages * self.shards)

    def leader(self, replica: int) -> int:
        """The rank that samples, and therefore schedules: the first shard of the last stage."""
        return ((replica + 1) * self.stages - 1) * self.shards

    def drafting_ranks(self, shards: int) -> list[int]:
        """The ranks that hold a drafter of so many shards: in each replica, the leader and those after it."""
        return [self.leader(replica) + shard for replica in range(self.replicas) for shard in range(shards)]


class Gpu(Struct, frozen=True, kw_only=True):
    """A GPU or an NPU, as one process sees it."""

    kind: GpuKind = "cuda"
    index: int
    identity: str  # The same in every process, whichever GPUs it may see.
    name: str
    capability: int = 0  # NVIDIA's compute capability: 90 is 9.0.
    multiprocessors: int = 0
    pytorch: str = ""  # The version of PyTorch in that process.
    has_code: bool = True  # Whether that PyTorch was built for this GPU.


class Host(Struct, frozen=True, kw_only=True):
    """What a rank finds of the machine that it runs on."""

    name: str
    boot: str  # Tells apart machines of one name.
    instruction_sets: list[str]  # Best first.
    nodes: list[list[list[int]]]  # By NUMA node and by core, the processors that the rank may use.
    cores: int  # How many cores the rank may keep busy.
    free_bytes: int
    gpus: list[Gpu] = []  # The GPUs that the rank may choose from. Empty if it is to use the CPU.


class Device(Struct, frozen=True, kw_only=True):
    """What one rank has to itself."""

    kind: DeviceKind = "cpu"
    kernels: str = ""  # An instruction set, "triton", "torch_npu" or "reference".
    gpu: Gpu | None = None  # None for a CPU, and for a GPU that is only planned for.
    threads: int = 0
    processors: list[int] = []  # The processors that the rank is pinned to, if any.
    host: str = ""
    free_bytes: int

    @property
    def is_reference(self) -> bool:
        return self.kernels == "reference"
