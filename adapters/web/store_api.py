"""What the overview, the list of sessions and the search page ask."""

from typing import Annotated, TypedDict

from msgspec import Meta, Struct, structs
from starlette.requests import Request

from rlmlog.adapters.operations import listing, overview, searching, spend
from rlmlog.adapters.presentation.amounts import lower_bound_note
from rlmlog.adapters.presentation.plain_text import readable, safe
from rlmlog.adapters.web.parameters import parameters
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import Usage
from rlmlog.runtime.catalogue.follower import Follower
from rlmlog.runtime.catalogue.listing import Order, Wanted
from rlmlog.runtime.log.summaries import TITLE_LENGTH, Summary

_DEAREST = 8


class _Filters(TypedDict):
    since: str | None
    until: str | None
    tz: str | None
    labels: Wanted


class _Question(Struct):
    since: str | None = None
    until: str | None = None
    tz: str | None = None
    label: list[str] = []
    """KEY=VALUE, or KEY= for no such label."""
    by: str = "model"
    status: str | None = None
    """Also `live`, and `incomplete` for a total that is a lower bound."""
    model: str | None = None
    no_model: bool = False
    spent: bool = False
    q: str = ""
    regex: bool = False
    case: bool = False
    within: list[str] = []
    tool: str | None = None
    sort: Order = "updated"
    reverse: bool = False
    offset: Annotated[int, Meta(ge=0, le=2**53)] = 0
    limit: Annotated[int, Meta(ge=1, le=500)] = 50

    @property
    def filters(self) -> _Filters:
        labels = {key: value or None for key, _, value in (pair.partition("=") for pair in self.label)}
        return {"since": self.since, "until": self.until, "tz": self.tz, "labels": labels}


class StoreApi:
    def __init__(self, store: Store, followed: Follower) -> None:
        self._store, self._followed = store, followed

    async def status(self, request: Request) -> object:
        followed = self._followed
        return {"version": followed.version, "reading": followed.reading, "store": safe(self._store.location)}

    async def labels(self, request: Request) -> object:
        return await listing.label_values(self._store, limit=100)

    async def spend(self, request: Request) -> object:
        asked = parameters(request, _Question)
        found = await overview.spend_over_time(self._store, asked.by, **asked.filters)
        return {
            **structs.asdict(found),
            "bars": [
                (bar.since, bar.until, bar.is_break, [(at, _figures(one)) for at, one in sorted(bar.parts.items())])
                for bar in found.bars
            ],
            "groups": [(value, _figures(spent)) for value, spent in found.groups],
            "series": overview.SERIES,
            "total": _figures(found.total),
            "missing": safe(lower_bound_note(found.total)),
            "damaged": {session: safe(why) for session, why in (await listing.damaged_sessions(self._store)).items()},
        }

    async def dearest(self, request: Request) -> object:
        """With what each spent under the filters, which may be less than its total."""
        filters = parameters(request, _Question).filters
        report = await spend.usage(self._store, sort="cost", limit=_DEAREST, **filters)
        spent = {
            str(row.group["session"]): row.usage for row in report.rows if row.usage.total_tokens or row.usage.cost_usd
        }
        found = await listing.summaries_of(self._store, spent)
        return [
            {**_row(found[session]), "total": _figures(bill)} for session, bill in spent.items() if session in found
        ]

    async def sessions(self, request: Request) -> object:
        asked = parameters(request, _Question)
        filters = listing.SessionFilters(
            **asked.filters,
            status=None if asked.status in ("live", "incomplete") else asked.status,
            live=asked.status == "live" or None,
            complete=False if asked.status == "incomplete" else None,
            model="" if asked.no_model else asked.model,
            title=asked.q or None,
            spent=asked.spent,
        )
        page = await listing.sessions(
            self._store, sort=asked.sort, reverse=asked.reverse, limit=asked.limit, offset=asked.offset, **filters
        )
        is_all = len(page) < asked.limit and (page or not asked.offset)
        count = asked.offset + len(page) if is_all else await listing.count_sessions(self._store, **filters)
        damaged = await listing.damaged_sessions(self._store)
        rows = [_row(one) | ({"status": "damaged"} if one.session in damaged else {}) for one in page]
        return {"sessions": rows, "count": count}

    async def search(self, request: Request) -> object:
        asked = parameters(request, _Question)
        hits = await searching.search(
            self._store,
            asked.q,
            regex=asked.regex,
            case_sensitive=asked.case,
            within=asked.within,
            tool=asked.tool,
            limit=asked.limit + 1,
            offset=asked.offset,
            **asked.filters,
        )
        found = await listing.summaries_of(self._store, {hit.session for hit in hits})
        return {
            "hits": [{**structs.asdict(hit), "snippet": _pieces(hit)} for hit in hits[: asked.limit]],
            "more": len(hits) > asked.limit,
            "sessions": {session: _row(summary) for session, summary in found.items()},
            "damaged": {session: safe(why) for session, why in hits.damaged.items()},
        }


def _pieces(hit: searching.Hit) -> list[str]:
    """Before the match, the match, and after it."""
    return [readable(hit.snippet[start:end]) for start, end in ((0, hit.start), (hit.start, hit.end), (hit.end, None))]


def _figures(usage: Usage) -> dict[str, object]:
    return {key: value for key, value in usage.as_json().items() if key != "missing"}


def _row(one: Summary) -> dict[str, object]:
    return {
        **{
            name: getattr(one, name)
            for name in ("session", "status", "live", "events", "agents", "updated_at", "labels")
        },
        "title": readable(one.title) + "…" * (len(one.title) >= TITLE_LENGTH - 1),
        "total": _figures(one.total),
        "missing": safe(lower_bound_note(one.total)),
    }
