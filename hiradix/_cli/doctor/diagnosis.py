"""What the doctor finds."""

from dataclasses import dataclass

from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Diagnosis:
    """It has a `fix` only if something is wrong."""

    name: str
    found: str
    fix: str | None = None


def diagnosis_table(findings: list[Diagnosis]) -> Table:
    table = Table(show_header=False, box=None)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(finding.name, Text(finding.found))
        if finding.fix:
            table.add_row("", Text(f"Fix: {finding.fix}", "yellow"))
    return table
