"""Storage for a replay: the planner's own tier, over a store that keeps no bytes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Sequence

from hiradix._base.plans.copies import round_up
from hiradix._base.plans.objects import MARK, Object
from hiradix._base.plans.storage import Read, Search, StoragePlan, StorageResult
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

    def run(self, plan: StoragePlan, page_bytes: Sequence[int]) -> StorageResult:
        """Carries out a plan of a planner whose host pages now have these sizes."""

        def size(item: Object) -> int:
            page = 0 if item.component == MARK else page_bytes[item.component]
            return HEADER_BYTES + item.pages * page

        if isinstance(plan, Search):
            return StorageResult(plan.id, ends=(last_end(plan, self.exists),))
        objects = [pages.item for pages in plan.pages]
        if isinstance(plan, Read):
            # Nobody has written since its search, so all that it wants is still there.
            return StorageResult(plan.id, stored_bytes=sum(map(size, objects)))
        lacking = [item for item in objects if item not in self._sizes]
        chain = set(plan.chain) if lacking else ()
        fitted = all(self.put(item, size(item), chain) for item in lacking)
        self.touch(plan.chain)
        missing = frozenset(i for i, item in enumerate(plan.chain) if item not in self._sizes)
        written = sum(map(size, lacking))
        return StorageResult(plan.id, not fitted, stored_bytes=written, missing=missing)
