"""The tables and the progress bar that the commands share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

T = TypeVar("T")


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2)


def counted(items: Iterable[T], description: str) -> Iterator[T]:
    """Yields items whose number is not known, and counts them in a progress bar."""
    with progress_bar() as bar:
        task, count = bar.add_task(description, total=None), 0
        for count, item in enumerate(items, 1):
            if count % 100 == 0:
                bar.update(task, completed=count)
            yield item
        bar.update(task, completed=count, total=count)


def table_of(
    rows: Sequence[Mapping[str, str]], left: Collection[str] = ("route",), **options: Any
) -> Table:
    """Returns a compact table of figures, with a column for each key of the first row."""
    columns = (Column(name, justify="left" if name in left else "right") for name in rows[0])
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True, **options)
    for row in rows:
        table.add_row(*(row.get(name, "") for name in rows[0]))
    return table
