"""`ls` and `catalogue`."""

from typing import get_args

import click

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.filters import Filters, filter_options, is_filtered, limit_option, page_size
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations.listing import sessions
from rlmlog.adapters.presentation.amounts import dollars, lacks
from rlmlog.adapters.presentation.plain_text import MISSING, one_line, table
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.days import Period
from rlmlog.runtime.catalogue.listing import STATUSES, Order
from rlmlog.runtime.catalogue.refreshing import build_catalogue
from rlmlog.runtime.log.summaries import Summary

_HEADER = ("session", "status", "updated", "project", "events", "agents", "tokens", "cost", MISSING, "task")


@store_command("ls", only_asks=True)
@filter_options
@click.option("--status", type=click.Choice(STATUSES), help="Only sessions with this status.")
@click.option("--model", metavar="MODEL", help="Only sessions with a call on this model.")
@click.option("--title", metavar="TEXT", help="Only sessions with this in their title or id, in any case.")
@click.option("--incomplete", is_flag=True, help="Only sessions whose total is a lower bound.")
@click.option("--live", is_flag=True, help="Only sessions that a process is writing.")
@click.option("--spent", is_flag=True, help="Go by the labels, day and model of each call, as usage does.")
@click.option("--sort", type=click.Choice(get_args(Order)), default="updated", help="The newest or largest first.")
@click.option("--reverse", "-r", is_flag=True, help="The oldest or smallest first.")
@limit_option("sessions")
@click.option("--offset", type=click.IntRange(0), default=0, metavar="N", help="Pass over the first N.")
@json_option
async def ls(
    store: Store,
    filters: Filters,
    status: str | None,
    model: str | None,
    title: str | None,
    incomplete: bool,
    live: bool,
    spent: bool,
    sort: Order,
    reverse: bool,
    limit: int | None,
    offset: int,
    as_json: bool,
) -> None:
    """List sessions, the most recently written first."""
    page = page_size(limit, is_a_table=not as_json)
    found = await sessions(
        store,
        status=status,
        model=model,
        title=title,
        complete=False if incomplete else None,
        live=live or None,
        spent=spent,
        sort=sort,
        reverse=reverse,
        limit=page and page + 1,
        offset=offset,
        **filters,
    )
    listed, period = found[:page], Period.of(tz=filters["tz"])
    if as_json:
        show_json([*map(_as_json, listed)])
    elif listed:
        show(table(_HEADER, [_row(one, period) for one in listed], "<<<<>>>><<", optional=("project", MISSING)))
        if len(found) > len(listed) and limit is None:
            say(f"There are more: --offset {offset + len(listed)} shows the next, and --limit 0 all.")
    elif is_filtered(filters) or any((status, model, title, incomplete, live, spent, offset)):
        say("No session matches.")
    else:
        say("This store has no sessions. Check --store, or try rlmlog demo, rlmlog run or rlmlog import.")


def _as_json(one: Summary) -> dict[str, object]:
    return {
        "session": one.session,
        "status": one.status,
        "events": one.events,
        "agents": one.agents,
        "started_at": one.started_at,
        "updated_at": one.updated_at,
        "title": one.title,
        "labels": one.labels,
        "live": one.live,
        "total": one.total.as_json(),
    }


def _row(one: Summary, period: Period) -> tuple[str, ...]:
    return (
        one.session,
        f"{one.status} (live)" if one.live else one.status,
        period.local(one.updated_at),
        one_line(one.labels.get("project", ""), 24),
        f"{one.events:,}",
        f"{one.agents:,}",
        f"{one.total.total_tokens:,}",
        dollars(one.total),
        lacks(one.total),
        one_line(one.title, 48),
    )


@store_command("catalogue")
@click.option("--rebuild", is_flag=True, help="Read every log again.")
@json_option
async def catalogue(store: Store, rebuild: bool, as_json: bool) -> None:
    """Bring the catalogue up to date for your own SQL, and print where it is."""
    location = await build_catalogue(store, rebuild=rebuild)
    show_json({"location": location}) if as_json else show(location)
