"""Joins the commands. Each imports what is slow to load only when it runs."""

import sys
from typing import Annotated

import typer

import hiradix
from hiradix._base.errors import HiradixError
from hiradix._cli.bench.command import bench
from hiradix._cli.changes import changes
from hiradix._cli.demo.command import demo
from hiradix._cli.doctor.command import doctor
from hiradix._cli.replay.command import replay
from hiradix._cli.store.command import store
from hiradix._cli.stress import stress

app = typer.Typer(
    help="A prefix cache for the FULL and sliding-window KV of LLMs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, doctor, bench, replay, stress, changes):
    app.command()(command)
app.add_typer(store, name="store")


def _print_version(asked: bool) -> None:
    if asked:
        print(hiradix.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except HiradixError as error:
        sys.exit(f"hiradix: {error}")
