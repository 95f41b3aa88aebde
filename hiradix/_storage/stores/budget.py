"""A folder's budget. It has a file of its own, so that it outlasts a damaged ledger."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from hiradix._storage.stores.ledger_tables import Totals

_NOT_SET = b"half"


class Budget:
    def __init__(self, root: Path, size: int | None, min_free: int) -> None:
        self._path, self._min_free = root / "budget", min_free
        self._size = None if size is None else min(size, (1 << 63) - 1)
        self._unsaved = size is not None

    def size(self) -> int | None:
        """What a user has set last. It is remembered, in case the folder is deleted."""
        if not self._unsaved and (text := self._text()).isdigit():
            self._size = int(text)
        return self._size

    def save(self, in_ledger: int | None) -> int | None:
        """Bring the file up to date, under the writers' lock, and return the `size`."""
        text = self._text()
        if self.size() is None and text != _NOT_SET:
            self._size = in_ledger or None  # hiradix 0.2.0 kept it only there.
        if text != (wanted := _NOT_SET if self._size is None else b"%d" % self._size):
            new = self._path.with_suffix(".new")
            with open(new, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(wanted + b"\n")
                file.flush()
                os.fsync(file.fileno())
            new.replace(self._path)
        self._unsaved = False
        return self._size

    def limit(self, totals: Totals, free: int) -> int:
        """The default grows with the room, or a start on a full disk would fix it near zero."""
        size = self.size()
        return max(totals.budget, (totals.bytes + free) // 2) if size is None else size

    def excess(self, totals: Totals, free: int) -> int:
        """The bytes that must go, for the budget and for `min_free`. It is negative if more fit."""
        return max(totals.bytes - self.limit(totals, free), self._min_free - free)

    def _text(self) -> bytes:
        try:
            file = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            return os.read(file, 19).strip()
        finally:
            os.close(file)
