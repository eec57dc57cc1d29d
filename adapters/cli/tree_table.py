"""The context tree as a table."""

from collections.abc import Iterator

from rlmlog.adapters.presentation.amounts import dollars, lacks
from rlmlog.adapters.presentation.plain_text import MISSING
from rlmlog.projections.state import Node

HEADER = ("agent", "id", "status", "context", "own tokens", "own cost", "total tokens", "total cost", MISSING)
ALIGN = "<<<>>>>><"


def walk(root: Node) -> Iterator[tuple[str, Node]]:
    """Each node with the branch drawing that goes before its name."""
    stack = [("", "", root)]
    while stack:
        branch, indent, node = stack.pop()
        yield branch, node
        for index, child in enumerate(reversed(node.children)):
            stack.append((indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   "), child))


def row(branch: str, node: Node) -> tuple[str, ...]:
    asleep = ", passivated" if node.residency == "passivated" and node.status != "deleted" else ""
    return (
        branch + node.name,
        node.id,
        node.status + asleep,
        f"{node.context_tokens:,}",
        f"{node.own.total_tokens:,}",
        dollars(node.own),
        f"{node.total.total_tokens:,}",
        dollars(node.total),
        lacks(node.own),
    )
