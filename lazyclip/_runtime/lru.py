"""A least-recently-used cache with a bound on the total weight of its values."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from lazyclip._runtime.process import per_process

V = TypeVar("V")

_lock = per_process(threading.RLock)


class Lru(Generic[V]):
    """Safe across threads and `fork`. A pickled or copied cache starts empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.weight = 0
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Lru, (self.capacity,)

    def get(self, key: Hashable) -> V | None:
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V, weight: int = 1) -> None:
        if weight > self.capacity:
            return
        with _lock():
            replaced = self._items.pop(key, None)
            self._items[key] = (value, weight)
            self.weight += weight - (replaced[1] if replaced else 0)
            while self.weight > self.capacity and self._items:
                self.weight -= self._items.popitem(last=False)[1][1]

    def discard(self, key: Hashable) -> None:
        with _lock():
            self.weight -= self._items.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with _lock():
            self._items.clear()
            self.weight = 0
