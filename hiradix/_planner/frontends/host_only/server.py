"""What the front end asks of its server. vLLM, the stress machine and the replay each answer it.

A block is the server's device page, and block 0 is none. Components are numbered as the workers
number them, before any are bundled.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Key, Namespace
from hiradix._base.plans.copies import CopyPlan
from hiradix._planner.request import Request
from hiradix._planner.tree.node import NO_HINTS, Hints

StateBlocks: TypeAlias = Mapping[int, int]
"""A block for each component of recurrent state."""


class Lora(NamedTuple):
    """A request's LoRA adapter, as the server knows it."""

    id: int
    """The workers have one adapter for each id, whatever its source."""
    label: str
    """The server's cache takes all adapters with this label for the same."""
    source: object
    reloads: bool = False
    """Whether each forward of the request reads the source again."""


class ServerRequest(ABC):
    """One of the server's requests, from its arrival to its end. Only the front end writes to it.

    It has a life in the planner from each admission to the next preemption.
    """

    cacheable = True
    """Whether the request's key says all that its KV depends on."""
    media: Sequence[Hashable] = ()
    """The identifiers of the request's images and sounds."""
    lora: Lora | None = None
    """An adapter that the front end is to name by its content. The key must not have it yet."""
    label: str | None = None
    """The label of that adapter, once the key has its content."""

    def __init__(self, name: Hashable, key: Key, hints: Hints = NO_HINTS) -> None:
        self.name, self.key, self.adapter = name, key, key.root[1]
        # Storage outlives the server, and an adapter's name says nothing of its weights.
        self.hints = hints if self.adapter is None else hints._replace(store=False)
        self.life: Request | None = None
        self.preemptions: int | None = None
        """The request's preemptions when its last life began, or None before its first life."""
        self.computing = False
        """Whether this life has been in a forward."""
        self.limit: int | None = None
        """The longest hit that the server would take, if that is less than all but one token."""
        self.local = 0
        """The tokens that the server's own cache had at the request's last match."""
        self.fetched = range(0)
        """The tokens that storage had brought by the request's last match."""
        self.last_state: dict[int, StateBlocks] = {}
        """By page, the blocks for the state after the last published page, for a preemption."""
        self.outdated = False
        """Whether the request has KV of former or unknown weights, or its tenant was deleted."""

    @abstractmethod
    def tables(self, start: int, end: int) -> Sequence[Sequence[int]]:
        """Return for each component the running request's blocks for its pages [start, end)."""

    @abstractmethod
    def cached(self, component: int, start: int, end: int) -> Sequence[int]:
        """Return the ended request's blocks in the server's cache for pages [start, end), or 0s."""

    def catch_up(self) -> None:  # noqa: B027
        """Extend the key by the tokens that the request has generated since the last call."""

    def hide(self) -> None:  # noqa: B027
        """From now on, let the request share nothing with others through the server's cache."""

    def may_load(self) -> bool:
        """Whether the server would load a hit from the host for this request."""
        return True

    def has_kv(self) -> bool:
        """Whether the server has computed, found or begun to load any of the request's tokens."""
        return self.life is not None

    def state_blocks(self, page: int) -> StateBlocks:
        """Return the blocks in which the request would have its state after `page` pages."""
        return {}

    @abstractmethod
    def holds_state(self, page: int, blocks: StateBlocks) -> bool:
        """Whether the blocks have the request's state after `page` pages, once the step has run."""

    def load_ended(self, end: int, error: HiradixError | None) -> None:  # noqa: B027
        """Note that every worker has restored the tokens up to `end`, or that one has failed."""


class ServerCache(ABC):
    """The server's pool of blocks. A free block keeps its KV until a request takes it."""

    pages: int
    """The FULL pages that the pool has room for, or 0 if it keeps no ended request's KV."""

    @abstractmethod
    def coldest(self) -> Iterable[int]:
        """Return the cached blocks that the server will give to requests next."""

    @abstractmethod
    def retain(self, backup: CopyPlan) -> Callable[[], None]:
        """Keep the backup's source blocks from reuse until the returned function is called."""

    @abstractmethod
    def watch(self, backup: CopyPlan) -> Callable[[], bool]:
        """Return a function that tells whether any of the backup's free sources has been reused."""

    @abstractmethod
    def forget(self) -> None:
        """Let no request hit what the cache has, not even in the blocks of running requests."""

    def forget_namespace(self, namespace: Namespace) -> None:
        """Forget at least what the namespace covers."""
        self.forget()
