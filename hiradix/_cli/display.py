"""The tables and the progress bar that the commands share."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2)


def table_of(rows: Sequence[Mapping[str, str]], **options: Any) -> Table:
    """Returns a compact table of figures, with a column for each key of the first row."""
    columns = (Column(name, justify="left" if name == "route" else "right") for name in rows[0])
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True, **options)
    for row in rows:
        table.add_row(*(row.get(name, "") for name in rows[0]))
    return table
