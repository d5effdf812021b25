"""The worked step of docs/architecture.md is the one that the scheduler makes."""

from nybble.core.plan import Limits
from nybble.core.step import ChunkResult
from nybble.engine.scheduler import Scheduler
from tests.docs.pages import table
from tests.support.engines import request


def test_the_worked_step():
    limits = Limits(context_length=32, block_size=4, num_kv_blocks=32, max_num_batched_tokens=8, max_num_seqs=8)
    scheduler = Scheduler(limits, lambda: 0)
    scheduler.add(request(0, list(range(9))))
    for sampled in [], [50]:
        scheduler.schedule()
        scheduler.update([ChunkResult(token_ids=sampled)])
    scheduler.add(request(1, [*range(8), 20, 21, 22]))
    scheduler.add(request(2, list(range(30, 40))))

    def row(chunk):
        positions = range(chunk.start, chunk.stop)
        slots = [chunk.blocks[position // 4] * 4 + position % 4 for position in positions]
        lists = (", ".join(map(str, each)) for each in (positions, chunk.blocks, slots))
        return ["ABC"[chunk.request_id], *lists, "yes" if chunk.samples else "no"]

    assert table("docs/architecture.md", "A worked step") == list(map(row, scheduler.schedule().chunks))
