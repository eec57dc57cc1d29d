"""However the entries are cut and ordered, the bill is that of an import of the same files."""

import json
import random
from itertools import count

import pytest

import rlmlog
from rlmlog.adapters.claude_agent_sdk import SessionStore
from support.transcripts import Claude, write

pytestmark = pytest.mark.anyio


class World:
    """Transcripts by session and subpath, with split replies, nested children, lost children and stated totals."""

    def __init__(self, dice, is_whole=False):
        self.dice, self.clock, self.files, self.metadata, self.spent = dice, count(1), {}, {}, 0
        self.ids = dice.choice(("requests", "requests", "bare", "relay"))
        self.is_whole = is_whole

    def sometimes(self, share):
        return not self.is_whole and self.dice.random() < share

    def reply(self, writer, block="ok", stop="end_turn"):
        dice, n = self.dice, next(self.clock)
        tokens = dice.choice((100, 200)) if self.ids == "requests" and not self.is_whole else 100 + n
        self.spent += tokens
        fields = {"id": "relay" if self.ids == "relay" else f"msg_{n}", "tokens": tokens}
        fields |= {"requestId": f"req_{n}"} if self.ids == "requests" else {}
        early = dice.choice((None, stop))
        lines = [
            writer.reply(next(self.clock), "so", out=out, stop=early, **fields) for out in range(dice.randrange(3))
        ]
        usage = {"server_tool_use": {"web_search_requests": 1}} if dice.random() < 0.1 else {}
        if self.sometimes(0.1):
            advice = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 7, "output_tokens": 3}
            usage["iterations"] = [{"type": "message", "input_tokens": tokens, "output_tokens": 2}, advice]
        stop = None if self.sometimes(0.05) else stop
        last = writer.reply(next(self.clock), block, out=dice.choice((2, 50)), stop=stop, usage=usage, **fields)
        return [*lines, last]

    def turn(self, session, writer, history, prompt, depth=0):
        lines = [writer.user(next(self.clock), prompt)]
        while depth < 2 and self.dice.random() < 0.35:
            lines += self.spawn(session, writer, history + lines, depth)
        if self.sometimes(0.05):
            lines.append(writer.user(next(self.clock), "so far", isCompactSummary=True))
        return lines + self.reply(writer)

    def spawn(self, session, writer, history, depth):
        dice, id = self.dice, f"a{next(self.clock)}"
        call = {
            "type": "tool_use",
            "id": f"t{id}",
            "name": "Agent",
            "input": {"prompt": id, "description": f"for {id}"},
        }
        lines = self.reply(writer, call, "tool_use")
        child = Claude(session, isSidechain=True, agentId=id)
        own = self.turn(session, child, [], id, depth + 1)
        last = own[-1]["message"]
        outcome = {"agentId": id} if self.is_whole or dice.random() < 0.7 else {"status": "completed"}
        if dice.random() < 0.5:
            outcome["usage"] = {"input_tokens": last["usage"]["input_tokens"], "output_tokens": 70}
        if self.sometimes(0.15):
            copy = {"type": "agent_progress", "agentId": id, "message": own[-1]}
            lines.append(writer.line(next(self.clock), "progress", data=copy))
        if not depth and self.sometimes(0.15):  # It starts with a copy of its parent's history.
            own = [line | child.common for line in history + lines[:1] if line["type"] != "progress"] + own
        if not self.sometimes(0.05):
            self.files[session, f"subagents/agent-{id}"] = own
            if dice.random() < 0.5:
                self.metadata[session, f"subagents/agent-{id}"] = {"toolUseId": f"t{id}"}
        return [*lines, writer.result(next(self.clock), f"t{id}", **outcome)]

    def session(self, session, turns=()):
        turns = [[line | {"sessionId": session} for line in turn] for turn in turns]
        for _ in range(self.dice.randint(1, 4)):
            turns.append(self.turn(session, Claude(session), [line for turn in turns for line in turn], "go on"))
        lines = self.files[session, None] = [line for turn in turns for line in turn]
        if self.sometimes(0.4):
            stated = {"m": {"inputTokens": self.spent * self.dice.choice((0.5, 1, 3)) // 1}}
            total = {"type": "cost-state", "totalCostUSD": self.dice.choice((0, 0.001, 9)), "modelUsage": stated}
            lines.insert(self.dice.randint(1, len(lines)), total)
        return turns

    def write(self, folder):
        for (session, subpath), lines in self.files.items():
            path = write(folder / (f"{session}/{subpath}.jsonl" if subpath else f"{session}.jsonl"), *lines)
            if (session, subpath) in self.metadata:
                path.with_suffix(".meta.json").write_text(json.dumps(self.metadata[session, subpath]))

    def entries(self):
        found = {name: list(lines) for name, lines in self.files.items()}
        for name, metadata in self.metadata.items():
            found[name].insert(self.dice.choice((0, len(found[name]))), {"type": "agent_metadata", **metadata})
        return found

    def batches(self, entries):
        left, largest = dict(entries), self.dice.choice((1, 3, 10))
        while left:
            name, size = self.dice.choice(list(left)), self.dice.randint(1, largest)
            yield name, left[name][:size]
            left[name] = left[name][size:]
            if not left[name]:
                del left[name]


def key(session, subpath=None):
    return {"project_key": "p", "session_id": session, **({"subpath": subpath} if subpath else {})}


def shape(node):
    return node.id, node.name, node.own, sorted(map(shape, node.children), key=lambda child: child[0])


@pytest.mark.parametrize("seed", range(80))
async def test_the_total_is_that_of_an_import(tmp_path, seed):
    world = World(dice := random.Random(seed))
    world.session("s")
    world.write(tmp_path)
    (imported,) = (await rlmlog.import_transcripts(rlmlog.open_store("memory:"), tmp_path)).sessions
    store, entries = rlmlog.open_store("memory:"), world.entries()
    sessions = SessionStore(store)
    await sessions.__aenter__()
    for name, batch in world.batches(entries):
        await sessions.append(key(*name), batch)
        if dice.random() < 0.1:
            await sessions.aclose()
            await (sessions := SessionStore(store)).__aenter__()
        if dice.random() < 0.1 and any("uuid" in entry for entry in batch):
            await sessions.append(key(*name), batch)
    assert {name: await sessions.load(key(*name)) for name in entries} == entries
    await sessions.aclose()
    total = (await rlmlog.verify(store, SessionStore.log_id(key("s")))).state.total
    assert (total, total.missing) == (imported.total, imported.total.missing)
    assert (await rlmlog.usage(store)).total == imported.total


@pytest.mark.parametrize("seed", range(10))
async def test_the_tree_is_that_of_an_import_when_entries_come_in_the_order_of_time(tmp_path, seed):
    world = World(random.Random(seed), is_whole=True)
    world.session("s")
    world.write(tmp_path)
    store, other = rlmlog.open_store("memory:"), rlmlog.open_store("memory:")
    await rlmlog.import_transcripts(other, tmp_path)
    lines = [(name, line) for name, lines in world.files.items() for line in lines]
    async with SessionStore(store) as sessions:
        for name, line in sorted(lines, key=lambda one: one[1]["timestamp"]):
            await sessions.append(key(*name), [line])
    tree = (await rlmlog.replay(store, SessionStore.log_id(key("s")))).tree
    assert shape(tree) == shape((await rlmlog.replay(other, "s")).tree)
    assert (tree.status, tree.total.complete) == ("done", True)


@pytest.mark.parametrize("seed", range(40))
async def test_forks_and_imports_of_the_same_files_never_bill_a_call_twice(tmp_path, seed):
    world, histories = World(dice := random.Random(seed), is_whole=True), []
    for number in range(dice.randint(2, 3)):
        source = dice.choice(histories) if histories and dice.random() < 0.8 else []
        start = dice.choice((0, 0, dice.randrange(len(source) or 1)))
        histories.append(world.session(f"s{number}", source[start : dice.randint(start + 1, len(source) or 1)]))
    world.write(tmp_path)
    store, batches = rlmlog.open_store("memory:"), list(world.batches(world.entries()))
    import_at = dice.randrange(2 * len(batches))
    sessions = SessionStore(store)
    await sessions.__aenter__()
    for place, (name, batch) in enumerate(batches, 1):
        await sessions.append(key(*name), batch)
        if place == import_at:
            await sessions.aclose()
            assert not any(one.error for one in (await rlmlog.import_transcripts(store, tmp_path)).sessions)
            await (sessions := SessionStore(store)).__aenter__()
    await sessions.aclose()
    bill = (await rlmlog.usage(store)).total
    assert (bill.input, bill.missing) == (world.spent, ())
    await rlmlog.import_transcripts(other := rlmlog.open_store("memory:"), tmp_path)
    assert bill == (await rlmlog.usage(other)).total
    await rlmlog.import_transcripts(store, tmp_path)
    assert (await rlmlog.usage(store)).total == bill
    for one in await rlmlog.sessions(store):
        await rlmlog.verify(store, one.session)


ODD = (
    None,
    True,
    -1,
    1e300,
    10**30,
    "",
    "root",
    "\ud800",
    "0001-01-01T00:00:00",
    "9999-12-31T23:59:59-23:00",
    [],
    [1],
    {},
    {"a": 1},
)


@pytest.mark.parametrize("seed", range(40))
async def test_no_value_in_an_entry_keeps_it_from_being_stored(seed):
    world = World(dice := random.Random(seed))
    world.session("s")
    entries = json.loads(json.dumps(list(world.entries().items())))
    for line in (line for _, lines in entries for line in lines if dice.random() < 0.5):
        holder, field = (
            line,
            dice.choice([name for name in line if name != "uuid"] + ["message"] * 3 * ("message" in line)),
        )
        while holder[field] and isinstance(holder[field], dict | list) and dice.random() < 0.8:
            holder = holder[field]
            field = dice.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[field] = dice.choice(ODD)
    store, entries = rlmlog.open_store("memory:"), {tuple(name): lines for name, lines in entries}
    async with SessionStore(store) as sessions:
        for name, batch in world.batches(entries):
            await sessions.append(key(*name), batch)
    async with SessionStore(store) as sessions:
        assert {name: await sessions.load(key(*name)) for name in entries} == entries
        assert len(await sessions.list_session_summaries("p")) == 1
    await rlmlog.verify(store, SessionStore.log_id(key("s")))
