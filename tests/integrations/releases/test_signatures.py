"""Which changes of a server's function hiradix can live with."""

import pytest

from hiradix.integrations._releases.changes import changes
from hiradix.integrations._releases.surface import VALUE, Surface
from hiradix.integrations.vllm._releases import SERVER

BEFORE = "(self, a: Optional[int], b: List[str]=None, *, c=1) -> Tuple[int, int]"


def breaks(after, hooks=()):
    old, new = (Surface({"m.f": form}, hooks=dict.fromkeys(hooks)) for form in (BEFORE, after))
    (change,) = changes(SERVER, old, new)
    assert str(change) == f"m.f was {BEFORE}, and is now {after}"
    return change.breaks


@pytest.mark.parametrize(
    ("old", "new"),
    [("Optional[int]", "int | None"), ("List", "list"), ("*,", "d=2, *,"), ("c=1", "d=2, c=1")],
)
def test_another_spelling_or_an_optional_parameter_passes(old, new):
    assert not breaks(BEFORE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a:", "x:"),
        ("[int]", "[Kind]"),
        ("=None", ""),
        ("c=1", "c=2"),
        ("c=1", "c=1, d"),
        ("b:", "d=2, b:"),
        ("int, int", "int, int, int"),
        (BEFORE, VALUE),
    ],
)
def test_any_other_change_fails(old, new):
    assert breaks(BEFORE.replace(old, new))


def test_a_hook_may_not_even_get_an_optional_parameter():
    assert breaks(BEFORE.replace("c=1", "c=1, d=2"), hooks=["f"])
