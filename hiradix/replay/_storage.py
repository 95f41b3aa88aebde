"""Storage for a replay: the planner's own tier, over a store that keeps no bytes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence

from hiradix._base.plans.copies import round_up
from hiradix._base.plans.objects import MARK, Object
from hiradix._base.plans.storage import Read, Search, StoragePlan, StorageResult, Write
from hiradix._storage.encoding import HEADER_BYTES
from hiradix._storage.search import last_end
from hiradix._storage.store import BLOCK


class SizeStore:
    """A store that keeps only each object's size, and charges and evicts as a folder does."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self._sizes: OrderedDict[Object, int] = OrderedDict()  # The oldest use comes first.

    def exists(self, objects: Sequence[Object]) -> list[bool]:
        return [item in self._sizes for item in objects]

    def touch(self, objects: Sequence[Object]) -> None:
        for item in objects:
            if item in self._sizes:
                self._sizes.move_to_end(item)

    def put(self, item: Object, size: int, chain: Collection[Object]) -> bool:
        """Stores an object and returns True, unless that would evict one of its `chain`."""
        if (size := round_up(size, BLOCK)) > self.budget:
            return False
        while self.used + size > self.budget:
            if (oldest := next(iter(self._sizes))) in chain:
                return False
            self.used -= self._sizes.pop(oldest)
        self._sizes[item] = size
        self.used += size
        return True


class SizeStorage:
    """Carries out one planner's storage plans. `page_bytes` gives its host pages' present sizes."""

    def __init__(self, store: SizeStore, page_bytes: Callable[[], Sequence[int]]) -> None:
        self._store, self._page_bytes = store, page_bytes

    def run(self, plan: StoragePlan) -> StorageResult:
        if isinstance(plan, Search):
            return StorageResult(plan.id, ends=(last_end(plan, self._store.exists),))
        objects = [pages.item for pages in plan.pages]
        if isinstance(plan, Read):
            # Nobody has written since its search, so all that it wants is still there.
            return StorageResult(plan.id, stored_bytes=sum(map(self._size, objects)))
        return self._write(plan, objects)

    def _write(self, plan: Write, objects: Sequence[Object]) -> StorageResult:
        store = self._store
        lacking = [objects[index] for index in self._missing(objects)]
        chain = set(plan.chain) if lacking else ()
        fitted = all(store.put(item, self._size(item), chain) for item in lacking)
        store.touch(plan.chain)
        missing, size = frozenset(self._missing(plan.chain)), sum(map(self._size, lacking))
        return StorageResult(plan.id, not fitted, stored_bytes=size, missing=missing)

    def _missing(self, objects: Sequence[Object]) -> list[int]:
        return [index for index, there in enumerate(self._store.exists(objects)) if not there]

    def _size(self, item: Object) -> int:
        page = 0 if item.component == MARK else self._page_bytes()[item.component]
        return HEADER_BYTES + item.pages * page
