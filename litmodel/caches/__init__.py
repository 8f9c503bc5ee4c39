"""What a KV cache may forget or round.

policy.py     what all policies share: when to evict, and how the kept tokens move
sinks.py      the first tokens and the last
h2o.py        those that have had the most attention
snapkv.py     those that the last few queries have read
settings.py   from `kv_dtype`, `cache` and `cache_budget` to a model that makes such caches

Every cache has two more things, which lie beside model.py: windows.py, and the dtypes in buffers.py.
"""

from litmodel.buffers import Buffer
from litmodel.caches.h2o import H2O
from litmodel.caches.policy import Held, Policy
from litmodel.caches.settings import POLICIES, CacheSettings
from litmodel.caches.sinks import Sinks
from litmodel.caches.snapkv import SnapKV

__all__ = ["H2O", "POLICIES", "Buffer", "CacheSettings", "Held", "Policy", "Sinks", "SnapKV"]
