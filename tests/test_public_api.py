"""What the manual shows is a promise: `public_api.txt` may gain lines and optional arguments only.

`python tests/test_public_api.py` prints the file anew. The JSON keys of the commands are pinned in
`public_keys.txt`, which each command's own test checks if running that command is slow.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer
from support import assert_public_keys, small_cache
from typer.testing import CliRunner

import hiradix
from hiradix._cli.app import app
from hiradix.metrics import Collector

MODULES = [
    "hiradix",
    "hiradix.integrations.sglang",
    "hiradix.integrations.transformers",
    "hiradix.integrations.vllm",
    "hiradix.metrics",
    "hiradix.replay",
    "hiradix.testing",
]
# Users get these from a call, and never make them.
RETURNED = {"Failure", "Fetch", "Lease", "Report", "Step", "StepBuffers"}
ROOT = Path(__file__).parents[1]
TRACE = ROOT / "examples" / "sample_trace.jsonl"
# The manual shows only these members and arguments of the stress machine, whose rules may change.
PARTLY_SHOWN = {
    "Machine": ("acquire", "come_back", "forward"),
    "Setup": ("layout", "pages", "host_bytes", "owner", "ranks", "tuning"),
    "Tuning": (),
    "Failure": ("error", "script"),
    "ManualCopies": ("advance", "complete", "complete_next", "fail", "pending", "reject_next"),
}
MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
CODE_WORDS = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", MANUAL, re.S))))


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    long = [p.name for p in bare if len(repr(p.default)) > 40]
    return str(inspect.Signature([p.replace(default=...) if p.name in long else p for p in bare]))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield from describe_class(name, value)


def describe_class(name, kind):
    shown = PARTLY_SHOWN.get(kind.__name__, CODE_WORDS)
    fields = getattr(kind, "_fields", ())
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    if kind.__name__ in RETURNED or (fields and kind.__name__ in PARTLY_SHOWN):
        yield name
        fields = ()  # No signature lists them, so they are listed as members.
    else:
        yield name + signature(kind)
    members = dict.fromkeys(inspect.get_annotations(kind)) | dict(inspect.getmembers(kind))
    for member, item in sorted(members.items()):
        inherited = issubclass(kind, tuple) and hasattr(tuple, member)
        if member in shown and not (member.startswith("_") or member in fields or inherited):
            pin_arguments = callable(item) and kind.__name__ != "Machine"
            yield f"{name}.{member}" + (signature(item) if pin_arguments else "")


def options(path, group):
    for name, command in sorted(group.commands.items()):
        yield from (f"{path} {name} {parameter.opts[0]}" for parameter in command.params)
        if hasattr(command, "commands"):
            yield from options(f"{path} {name}", command)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            # The connector's methods are vLLM's interface, and it loads only beside vLLM.
            value = None if name == "HiradixConnector" else getattr(module, name)
            yield from describe(f"{module.__name__}.{name}", value)
    yield from options("$ hiradix", typer.main.get_command(app))
    with small_cache() as cache:
        samples = [sample for family in Collector(cache).collect() for sample in family.samples]
    yield from (f"{sample.name} {sample.labels}" for sample in samples)


def test_names_signatures_flags_and_metrics_are_the_pinned_ones():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "arguments",
    [["doctor"], ["replay", str(TRACE), "--limit", "5"], ["stress", "--steps", "10"]],
    ids=lambda arguments: arguments[0],
)
def test_the_json_keys_are_the_pinned_ones(arguments):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert_public_keys(arguments[0], json.loads(result.stdout))


def test_every_other_module_is_private():
    found = [module.name for module in pkgutil.walk_packages(hiradix.__path__, "hiradix.")]
    public = {name for name in found if "._" not in name}
    assert public == {*MODULES[1:], "hiradix.integrations"}


def test_the_docs_name_all_that_is_public():
    text = (ROOT / "docs" / "library.md").read_text()
    words = set(re.findall(r"`(\w+)", text))
    assert {n for m in MODULES for n in importlib.import_module(m).__all__} <= words


if __name__ == "__main__":
    print("\n".join(surface()))
