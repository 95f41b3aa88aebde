"""The public API is a promise: `public_api.txt` may gain lines and optional arguments, no more.

`python tests/test_public_api.py` prints the file anew.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import typer
from support import small_cache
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
RETURNED = {"Lease", "Step", "StepBuffers"}
TRACE = Path(__file__).parents[1] / "examples" / "sample_trace.jsonl"
JSON_RUNS = [
    "bench --size 4MiB --row-bytes 584 --page-size 16 --repeats 1 --kv normal --device cpu",
    "demo --model random:tiny --tokens 16 --device cpu",
    "doctor",
    "replay TRACE --limit 5",
    "stress --steps 10",
]
FOR_THE_CACHE = ("hiradix.testing.ManualCopies.name", "hiradix.testing.ManualCopies.submit")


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
        yield name + ("" if value.__name__ in RETURNED else signature(value))
        fields = getattr(value, "_fields", ())
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value)]
        attributes = dict.fromkeys(inspect.get_annotations(value))
        for member, item in sorted((attributes | dict(inspect.getmembers(value))).items()):
            inherited = issubclass(value, tuple) and hasattr(tuple, member)
            private = member.startswith("_") or f"{name}.{member}" in FOR_THE_CACHE
            if not (private or member in fields or inherited):
                yield f"{name}.{member}" + (signature(item) if callable(item) else "")


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}
    return {path}


def outputs():
    for line in JSON_RUNS:
        name, *arguments = line.split()
        arguments = [word.replace("TRACE", str(TRACE)) for word in arguments]
        result = CliRunner().invoke(app, [name, *arguments, "--json"], catch_exceptions=False)
        yield from (f"$ hiradix {name}: {key}" for key in sorted(keys(json.loads(result.stdout))))
    with small_cache() as cache:
        samples = [sample for family in Collector(cache).collect() for sample in family.samples]
    yield from (f"{sample.name} {sample.labels}" for sample in samples)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            # The connector's methods are vLLM's interface, and it loads only beside vLLM.
            value = None if name == "HiradixConnector" else getattr(module, name)
            yield from describe(f"{module.__name__}.{name}", value)
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for parameter in command.params:
            yield f"$ hiradix {name} {parameter.opts[0]}"
    yield from outputs()


def test_names_signatures_flags_and_keys_are_the_pinned_ones():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_every_other_module_is_private():
    found = [module.name for module in pkgutil.walk_packages(hiradix.__path__, "hiradix.")]
    public = {name for name in found if "._" not in name}
    assert public == {*MODULES[1:], "hiradix.integrations"}


def test_the_docs_name_all_that_is_public():
    text = (Path(__file__).parents[1] / "docs" / "library.md").read_text()
    words = set(re.findall(r"`(\w+)", text))
    assert {n for m in MODULES for n in importlib.import_module(m).__all__} <= words


if __name__ == "__main__":
    print("\n".join(surface()))
