import ast
import inspect
from itertools import pairwise

import pytest

from rlmlog.core import events
from rlmlog.core.events import EVENT_TYPES, Body, Event, Metered, ToolCall, Traits, Unknown

TYPES = [*EVENT_TYPES.values(), Unknown]


def descendants(kind):
    return [one for child in kind.__subclasses__() for one in (child, *descendants(child))]


def test_every_event_class_is_a_known_type_and_is_exported():
    ours = {kind for kind in descendants(Event) if kind.__module__.startswith("rlmlog.")}
    assert ours == {*TYPES, Metered} == {getattr(events, kind.__name__) for kind in ours}


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_declares_its_own_traits(kind):
    assert isinstance(vars(kind).get("traits"), Traits)


@pytest.mark.parametrize("kind", [*TYPES, Event, Metered, Body, ToolCall])
def test_every_type_and_field_has_a_docstring(kind):
    (node,) = ast.parse(inspect.getsource(kind)).body
    bare = [
        line.target.id
        for line, following in pairwise([*node.body, None])
        if isinstance(line, ast.AnnAssign) and not isinstance(following, ast.Expr)
    ]
    assert ast.get_docstring(node)
    assert set(bare) & set(kind.__struct_fields__) == set()
