"""The options of `hiradix store`, and its output."""

import json
import math
import re
from dataclasses import asdict
from typing import Annotated

import typer

from hiradix._base.errors import InvalidArgumentError, StorageError
from hiradix._base.plans.objects import TAG_DIGITS, tag
from hiradix._base.units import parse_duration, parse_size
from hiradix._cli.display import counted
from hiradix._cli.store.info import show, summarize
from hiradix._cli.store.removal import Outcome, delete_ending, trim_store
from hiradix._cli.store.watched import WatchedStore

Url = Annotated[
    str,
    typer.Argument(metavar="URL", envvar="HIRADIX_STORAGE", help="A folder or a store's URL."),
]
Timeout = Annotated[
    str, typer.Option(metavar="TIME", help="Give up if the store is silent for so long.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_TIMEOUT = "30s"
_ANY = "?" * TAG_DIGITS

store = typer.Typer(help="Show, trim or delete what a store holds.", no_args_is_help=True)


@store.command()
def info(
    url: Url = "",
    tenant: Annotated[
        list[str] | None,
        typer.Option(metavar="SALT", help="Show which tag this tenant has. May be repeated."),
    ] = None,
    timeout: Timeout = _TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Show the objects and bytes of each tenant and of each age."""
    with _watched(url, timeout) as opened:
        summary = summarize(counted(opened.scan(), "listing"), tenant or ())
    report = {"store": opened.place, **summary}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


@store.command()
def trim(
    url: Url = "",
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="Keep at most this, e.g. 500GiB.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Keep nothing unused for longer, e.g. 7d.")
    ] = None,
    yes: Yes = False,
    timeout: Timeout = _TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Remove the least recently used objects, down to a size or an age."""
    if size is None and older_than is None:
        raise InvalidArgumentError("say what to trim to, with --size or --older-than")
    most = math.inf if size is None else float(parse_size(size, "--size"))
    age = math.inf if older_than is None else parse_duration(older_than, "--older-than")
    with _watched(url, timeout) as opened:
        outcome = trim_store(opened, most, age, yes)
    _report(opened.place, outcome, as_json)


@store.command()
def delete(
    url: Url = "",
    tenant: Annotated[
        list[str] | None, typer.Option(metavar="SALT", help="The tenant with this salt.")
    ] = None,
    tenant_tag: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="TAG", help="The tenant with this tag, as info shows it."),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="This adapter, of that tenant or else of all."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of hiradix's objects.")] = False,
    yes: Yes = False,
    timeout: Timeout = _TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Remove a tenant, an adapter or everything, and check that nothing of it is left."""
    if everything == bool(tenant or tenant_tag or adapter):
        raise InvalidArgumentError("give either --all, or --tenant, --tag or --adapter")
    ending, what = "", "everything"
    if not everything:
        ending, what = _selection(tenant or [], tenant_tag or [], adapter or [])
    with _watched(url, timeout) as opened:
        outcome = delete_ending(opened, ending, what, yes)
    _report(opened.place, outcome, as_json)


def _selection(salts: list[str], tags: list[str], adapters: list[str]) -> tuple[str, str]:
    """The ending of the names that the options select, and the same in words."""
    # The options are lists only for this. Otherwise the last would win, and the others remain.
    if len(salts + tags) > 1 or len(adapters) > 1:
        raise InvalidArgumentError("give at most one --tenant or --tag, and one --adapter")
    if "" in salts + adapters:
        raise InvalidArgumentError("--tenant and --adapter must not be empty")
    if tags and not re.fullmatch(f"[0-9a-f]{{{TAG_DIGITS}}}", tags[0]):
        raise InvalidArgumentError(
            f"--tag must be {TAG_DIGITS} hexadecimal digits in lower case, got {tags[0]!r}"
        )
    tenant = tag(salts[0]) if salts else tags[0] if tags else _ANY
    words = [f"the adapter {name!r}" for name in adapters]
    words += [f"the tenant {salt!r} (tag {tenant})" for salt in salts]
    words += [f"the tenant with the tag {given}" for given in tags]
    return tenant + (tag(adapters[0]) if adapters else _ANY), " of ".join(words)


def _watched(url: str, timeout: str) -> WatchedStore:
    if not url:
        raise InvalidArgumentError("name the store, as an argument or in HIRADIX_STORAGE")
    return WatchedStore(url, parse_duration(timeout, "--timeout"))


def _report(place: str, outcome: Outcome, as_json: bool) -> None:
    removed, left, complaint = outcome
    if as_json:
        amounts = {"removed": removed and asdict(removed), "left": left and asdict(left)}
        print(json.dumps({"store": place, **amounts}, indent=2))
    elif removed is None:
        print("The store reports that it has removed them all.")
    else:
        print(f"Removed {removed}.")
    if complaint:
        raise StorageError(complaint)
