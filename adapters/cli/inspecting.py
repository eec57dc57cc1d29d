"""`ls`."""

import click

from rlmlog.adapters.cli.common import (
    json_option,
    label_option,
    store_command,
)
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.presentation.amounts import dollars, lacks
from rlmlog.adapters.presentation.plain_text import MISSING, one_line, table
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.summaries import sessions


@store_command("ls")
@click.option("--limit", "-n", type=click.IntRange(1), help="Show only the newest N.")
@label_option
@json_option
async def ls(store: Store, limit: int | None, labels: dict[str, str], as_json: bool) -> None:
    """List sessions, the most recently written first."""
    listed = await sessions(store, labels=labels, limit=limit)
    if as_json:
        fields = ("session", "status", "events", "agents", "started_at", "updated_at", "title", "labels")
        show_json([{**{key: getattr(one, key) for key in fields}, "total": one.total.as_json()} for one in listed])
    elif labels and not listed:
        say("No session has those labels.")
    elif not listed:
        say("This store has no sessions. Check --store, or try rlmlog demo, rlmlog run or rlmlog import.")
    else:
        rows = [
            (
                one.session,
                one.status,
                one.updated_at[:16].replace("T", " "),
                f"{one.events:,}",
                f"{one.agents:,}",
                f"{one.total.total_tokens:,}",
                dollars(one.total),
                lacks(one.total),
                one_line(one.title, 48),
            )
            for one in listed
        ]
        show(
            table(
                ("session", "status", "updated (UTC)", "events", "agents", "tokens", "cost", MISSING, "task"),
                rows,
                "<<<>>>><<",
            )
        )
