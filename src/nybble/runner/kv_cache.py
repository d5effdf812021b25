"""The tensors of the KV cache and of the recurrent states. The scheduler hands out their blocks and slots."""

from nybble.backends.base import Backend
from nybble.core.batch import LayerCache
from nybble.core.plan import Limits, RankPlan
from nybble.core.specs import KVCacheDtype, KVCacheSpec, StateSpec


def allocate_kv_caches(backend: Backend, rank: RankPlan, limits: Limits, dtype: KVCacheDtype) -> list[LayerCache]:
    """Allocates the cache that each of a rank's layers declares."""
    caches: list[LayerCache] = []
    for spec in rank.kv_caches:
        if isinstance(spec, KVCacheSpec):
            caches.append(backend.allocate_kv_cache(spec, limits.blocks_in(spec.window), limits.block_size, dtype))
        elif isinstance(spec, StateSpec):
            caches.append(backend.allocate_states(spec, limits.state_slots))
        else:
            caches.append(caches[spec.layer - rank.layers[0]] if spec else None)
    return caches
