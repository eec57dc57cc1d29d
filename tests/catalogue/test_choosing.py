"""Choosing and counting sessions, and the sessions behind a row of spend."""

import pytest

import rlmlog
from rlmlog import Session, Usage, errors
from support import audited
from support.commands import rlmlog_json

pytestmark = pytest.mark.anyio


async def call(store, name, day, model, text="hi", cost=1, **labels):
    clock = audited.Clock(f"2026-05-0{day}T10:00:00")
    async with Session.open(store, name, clock=clock, labels=labels or None) as session:
        await session.record("root", "user", text)
        await session.record("root", "assistant", "ok", model=model, usage=Usage(5, cost_usd=cost))


async def some_work(store):
    await call(store, "a", 1, "m", "Fix the STRASSE 100%", project="shop")
    await rlmlog.usage(store)
    await call(store, "a", 3, "m-2", project='sho"p')
    await call(store, "Bee", 2, "m-2", "Éclair_", cost=None, project="shop", user="ann")
    await call(store, "c", 3, None)
    await call(store, "d", 2, "m", project="shop")


async def listed(store, **filters):
    found = sorted(one.session for one in await rlmlog.sessions(store, limit=9, **filters))
    assert await rlmlog.count_sessions(store, **filters) == len(found)
    return " ".join(found)


async def test_sessions_are_chosen_by_model_completeness_liveness_title_and_a_missing_label(store):
    await some_work(store)
    assert [await listed(store, model=model) for model in ("m", "m-2", "M", "")] == ["a d", "Bee a", "", "c"]
    assert [await listed(store, complete=flag) for flag in (False, True)] == ["Bee", "a c d"]
    titles = {"straße": "a", "éCLAIR": "Bee", "%": "a", "_": "Bee", "bE": "Bee", "\0": "", "\ud800": ""}
    assert {title: await listed(store, title=title) for title in titles} == titles
    assert await listed(store, labels={"project": None}) == "c"
    assert await listed(store, labels={"project": "shop", "user": None}) == "d"
    assert await listed(store, labels={"project": 'sho"p'}) == "a"
    assert await listed(store, labels={"project": "sho"}) == await listed(store, live=True) == ""
    async with Session.open(store, "c"):
        assert [await listed(store, live=flag) for flag in (True, False)] == ["c", "Bee a d"]
    assert await rlmlog.label_values(store) == {"project": {"shop": 2, 'sho"p': 1}, "user": {"ann": 1}}
    assert (await rlmlog.label_values(store, limit=1))["project"] == {"shop": 2}
    for wrong in ({"model": 1}, {"live": "yes"}, {"title": b"x"}, {"labels": {"": None}}, {"labels": {"a": ""}}):
        with pytest.raises(errors.InvalidInput):
            await rlmlog.count_sessions(store, **wrong)


async def test_each_row_of_spend_leads_to_the_sessions_that_make_it_up(store):
    await some_work(store)
    await rlmlog.copy(store, "d", store, name="d-copy")
    await call(store, "d", 4, "m")
    for column in ("project", "model"):
        behind = {}
        for row in (await rlmlog.usage(store, by=["day", column, "session"], tz="UTC")).rows:
            behind.setdefault((row.group["day"], row.group[column]), []).append(row.group["session"])
        assert len(behind) >= 5
        for (day, value), sessions in behind.items():
            bar = {"labels": {"project": value}} if column == "project" else {"model": value or ""}
            assert await listed(store, since=day, until=day, tz="UTC", spent=True, **bar) == " ".join(sorted(sessions))
    assert await listed(store, labels={"project": "shop"}, spent=True, complete=True) == "a d"
    assert [row.group["session"] for row in (await rlmlog.usage(store, labels={"project": None})).rows] == ["c"]


async def test_hits_are_paged_and_chosen_by_a_missing_label(store):
    await some_work(store)
    hits = await rlmlog.search(store, "ok")
    assert len(hits) == 5
    assert await rlmlog.search(store, "ok", offset=1, limit=2) == hits[1:3]
    assert await rlmlog.search(store, "ok", offset=3) == hits[3:]
    assert await rlmlog.search(store, "ok", offset=9, limit=1) == []
    assert [hit.session for hit in await rlmlog.search(store, "ok", labels={"project": None})] == ["c"]


async def test_ls_has_those_filters(tmp_path):
    async with rlmlog.open_store(tmp_path) as store:
        await some_work(store)

    def ls(*flags):
        return [one["session"] for one in rlmlog_json("ls", "--store", tmp_path, *flags)]

    assert ls("--model", "m-2", "--incomplete") == ["Bee"]
    assert ls("--title", "fix", "--spent", "--label", "project=shop") == ["a"]
    assert ls("--live") == []
