"""The device pages of a server that allocates them itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from hiradix.testing._oracle import require
from hiradix.testing._setups import alike_components
from hiradix.testing._testbed import Testbed


class ServerPages:
    """Allocates each component's pages, and counts the users of each. Page 0 stands for no page.

    Page numbers stay on the CPU even beside a GPU, so that no check waits for it.
    """

    def __init__(self, beds: Sequence[Testbed]) -> None:
        self._beds, self._sizes = beds, beds[0].setup.pages
        self._windows = beds[0].setup.geometry.windows
        self.pool_of = {c: some[0] for some in alike_components(beds[0].setup) for c in some}
        """For each component, the first one that lies over the same memory and lists its pages."""
        self.unused = [
            list(range(1, size + 1)) if self.pool_of[c] == c else []
            for c, size in enumerate(self._sizes)
        ]
        for bed in beds:
            bed.free_pages = lambda component: self.unused[component]
        self._users: list[Counter[int]] = [Counter() for _ in self._sizes]
        self.translation = np.zeros((len(self._sizes), self._sizes[0] + 1), np.int64)
        """Maps a FULL page to each component's page, for a server whose requests have one table."""
        self.translation[0] = np.arange(self._sizes[0] + 1)

    def has_room(self, pages: Sequence[int]) -> bool:
        needs: Counter[int] = Counter()
        for component, count in enumerate(pages):
            needs[self.pool_of[component]] += count
        return all(count <= len(self.unused[pool]) for pool, count in needs.items())

    def take(self, component: int, count: int) -> list[int]:
        unused = self.unused[self.pool_of[component]]
        require(count <= len(unused), "refusal", "more pages were allocated than were free")
        return self.share(component, [unused.pop() for _ in range(count)])

    def share(self, component: int, pages: list[int]) -> list[int]:
        self._users[self.pool_of[component]].update(filter(None, pages))
        return pages

    def give(self, component: int, pages: Iterable[int]) -> None:
        users = self._users[pool := self.pool_of[component]]
        for page in filter(None, pages):
            require(users[page], "leak", f"page {page} of component {component} was freed twice")
            users[page] -= 1
            if not users[page]:
                self.unused[pool].append(page)
                for bed in self._beds:
                    bed.freed[pool].add(page)

    # The cache calls the methods below, as it does those of an engine's allocator.

    def capacity(self, component: int) -> int:
        return self._sizes[component]

    def free_pages(self, component: int) -> int:
        return len(self.unused[component])

    def allocate(self, component: int, pages: int) -> torch.Tensor:
        return torch.tensor(self.take(component, pages), dtype=torch.int64, device="cpu")

    def free(self, component: int, pages: torch.Tensor) -> None:
        self.give(component, pages.tolist())

    def link(self, component: int, full: torch.Tensor, swa: torch.Tensor) -> None:
        require(component in self._windows, "leak", f"component {component} has no translation")
        self.translation[component, full.numpy()] = swa.numpy()

    def unlink(self, component: int, full: torch.Tensor) -> None:
        self.link(component, full, torch.zeros_like(full))
