"""Each field of a part has one writer, and only the planner's package reaches into its parts."""

import ast
from dataclasses import fields
from pathlib import Path

import pytest

import hiradix
from hiradix._planner.tree.node import Part

ROOT = Path(hiradix.__file__).parent
NODES = {
    path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text())))
    for path in ROOT.rglob("*.py")
}

WRITERS = {
    **dict.fromkeys(("used", "worth", "point", "own_point", "cold"), "tree/writer.py"),
    **dict.fromkeys(("device", "host", "backup", "restore", "guard", "claims"), "tree/writer.py"),
    **dict.fromkeys(("device_entry", "host_entry"), "tree/order.py"),
    "locks": "holds.py",
    "branch": "policy/states.py",
}
PLANNER_PARTS = {
    *("radix", "copies", "residency", "holds", "packing", "retention"),
    *("policy", "recorder", "storage", "owner", "scope"),
}


def attributes(names):
    """Each `something.name` in the source, with its file."""
    return [
        (file, node)
        for file, nodes in NODES.items()
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr in names
    ]


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def test_every_field_of_a_part_that_changes_has_a_writer():
    fixed = {"node", "component", "_measured"}
    assert {field.name for field in fields(Part)} == WRITERS.keys() | fixed


@pytest.mark.parametrize("field", WRITERS)
def test_one_file_writes_the_field(field):
    files = {
        file
        for file, node in attributes({field})
        if file.startswith("_planner/") and isinstance(node.ctx, ast.Store)
        if last_name(node.value) not in ("self", "hold")  # These have fields of the same names.
    }
    assert files == {f"_planner/{WRITERS[field]}"}


def test_only_the_writer_tells_the_order_to_requeue():
    files = {file for file, _ in attributes({"requeue"})}
    assert files == {"_planner/tree/writer.py", "_planner/tree/order.py"}


def test_only_the_planners_package_reaches_into_its_parts():
    places = [
        f"{file}:{node.lineno}"
        for file, node in attributes(PLANNER_PARTS)
        if last_name(node.value).endswith("planner")
    ]
    assert any(place.startswith("_planner/") for place in places)
    assert [place for place in places if not place.startswith("_planner/")] == []


def test_no_module_imports_a_private_name_of_another():
    """Ruff's rule covers attributes, but not imports."""
    imported = [
        Path(*node.module.split("."), alias.name)
        for nodes in NODES.values()
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hiradix")
        for alias in node.names
        if alias.name.startswith("_") and not alias.name.startswith("__")
    ]
    assert [name for name in imported if ROOT.parent.joinpath(f"{name.parent}.py").exists()] == []
