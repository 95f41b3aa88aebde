"""Which recurrent states on a request's path are still worth their bytes.

A state weighs as much as thousands of tokens of KV, so a path cannot keep one for every turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hiradix._planner.tree.node import CHECKPOINT, KEPT, Part, Snapshot


def review(newest: Part, snapshots: Sequence[Snapshot], prompt: int) -> Iterator[tuple[Part, int]]:
    """Yield the states on the path up to `newest` whose worth is to be set, each with that worth.

    The newest state supersedes those before it, except the last one up to each of the request's
    `snapshots` and those from which several paths go on. The request's prompt has `prompt` pages.
    """
    wanted = [snapshot for snapshot in snapshots if snapshot.worth == KEPT]
    parts = (node.parts[newest.component] for node in newest.node.ancestry())
    earlier = [part for part in parts if part.resident and part is not newest]
    # A later state within the prompt adds little to the one that was wanted for the prompt's end.
    ends = [snapshot.page for snapshot in wanted[-1:]]
    needless = newest.node.end <= prompt and any(part.node.end in ends for part in earlier)
    below = newest.node.end + 1
    for part in (newest, *earlier):
        served = [snapshot for snapshot in wanted if part.node.end <= snapshot.page < below]
        below = part.node.end
        part.branch |= any(snapshot.branch for snapshot in served)
        if served or part.branch or (part is newest and not needless):
            yield part, KEPT
        elif part.kept or part is newest:
            yield part, CHECKPOINT
