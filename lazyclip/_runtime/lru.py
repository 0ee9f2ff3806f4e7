"""A least-recently-used cache with a bound on the total weight of its values."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from lazyclip._runtime.threads import after_fork

V = TypeVar("V")

_caches: weakref.WeakSet[Lru[Any]] = weakref.WeakSet()


class Lru(Generic[V]):
    """Safe across threads and `fork`. A pickled or copied cache starts empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.weight = 0
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()
        _caches.add(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Lru, (self.capacity,)

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            item = self._items.get(key)
            if item is None:
                return None
            self._items.move_to_end(key)
            return item[0]

    def put(self, key: Hashable, value: V, weight: int = 1) -> None:
        if weight > self.capacity:
            return
        with self._lock:
            replaced = self._items.pop(key, None)
            self._items[key] = (value, weight)
            self.weight += weight - (replaced[1] if replaced else 0)
            while self.weight > self.capacity and self._items:
                self.weight -= self._items.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self.weight = 0


def _unlock_all() -> None:
    for cache in _caches:
        interrupted = cache._lock.locked()
        cache._lock = threading.Lock()
        if interrupted:
            cache.clear()


after_fork(_unlock_all)
