"""Mistakes that would make a replay, or a cache, differ from the live state."""

import ast
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlmlog import Session, open_store
from rlmlog.core.events import Message
from rlmlog.projections import fold
from rlmlog.runtime.log.snapshots import SNAPSHOTS
from rlmlog.runtime.log.summaries import SUMMARIES
from rlmlog.stores.catalogue import tables

CHECKOUT = Path(__file__).parents[2]
NEVER_CACHED = {"links.py", "outline.py", "tree_history.py", "explanation.py"}
FOLDS = {
    f"projections/{file.name}" for file in (CHECKOUT / "projections").glob("*.py") if file.name not in NEVER_CACHED
}
READ_SHARE = ("weighted_reads", "_read_share", "_USUAL_READ_SHARE")
STATE = {"core/state.py", "core/usage.py", *(f"core/rules/budgets.py:{name}" for name in READ_SHARE)}
SUMMARY = {f"runtime/log/summaries.py:{name}" for name in ("Doubt", "Summary", "summarise")}
ROWS = {"core/ports/catalogue.py", "runtime/catalogue/rows.py", "stores/catalogue/tables.py"}
CATALOGUE = SimpleNamespace(version=tables.VERSION)
NOT_SUMMARISED = {"projections/calls.py", "projections/residency.py"}

# What each version of a cache was filled by. Add a line with the next version; never edit a released one.
CACHES = {
    "SNAPSHOTS": (SNAPSHOTS, FOLDS | STATE, {1: "cae47c685946", 4: "cc301127a2e7"}),
    "SUMMARIES": (SUMMARIES, (FOLDS - NOT_SUMMARISED) | STATE | SUMMARY, {2: "61898d82c058", 6: "6317434b4ded"}),
    "CATALOGUE": (CATALOGUE, (FOLDS - NOT_SUMMARISED) | STATE | SUMMARY | ROWS, {1: "abd875ff6854", 2: "c389ceb0bf21"}),
}


def shape(node):
    """The code without its docstrings, imports and layout, the same on every version of Python."""
    if isinstance(node, list):
        return [*filter(None, map(shape, node))]
    if not isinstance(node, ast.AST):
        return repr(node)
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
        return None
    return [type(node).__name__, *shape([value for _, value in ast.iter_fields(node) if value is not None])]


def code_of(source):
    path, _, name = source.partition(":")
    body = ast.parse((CHECKOUT / path).read_text()).body
    if name:
        (found,) = [node for node in body if name in (getattr(node, "name", ""), ast.unparse(node).split()[0])]
        return shape(found)
    return shape(body)


@pytest.mark.parametrize("name", CACHES)
def test_a_changed_fold_raises_its_caches_version(name):
    codec, sources, versions = CACHES[name]
    digest = sha256(repr([code_of(source) for source in sorted(sources)]).encode()).hexdigest()[:12]
    assert (codec.version, digest) == max(versions.items()), (
        f"The code that fills {name} has changed, so a cache from before may give a wrong answer. "
        f"Raise its version, and add {max(versions) + 1}: {digest!r} to CACHES."
    )


@pytest.mark.anyio
async def test_a_fold_that_reads_an_undeclared_body_fails_at_the_first_write(monkeypatch):
    monkeypatch.setitem(fold._FOLDS, Message, (*fold._FOLDS[Message], lambda state, event: len(event.text)))
    async with Session.open(open_store("memory:"), "s") as session:
        with pytest.raises(fold.BrokenRule, match="body_is_folded"):
            await session.record("root", "user", "Hi")
