"""No call counts twice and no two calls merge, whichever files come first. Each world knows what was really spent."""

import asyncio
import json
import random
from itertools import count

import pytest

from rlmlog.adapters.importers import builder, shared_calls
from rlmlog.adapters.operations import importing
from support.transcripts import Claude, Codex, Prime, write

pytestmark = pytest.mark.anyio


def claude_world(dice):
    """Sessions that are resumed from any part of another, with children, behind a relay or not."""
    files, spent, histories, clock = {}, 0, [], count(1)
    relay = dice.random() < 0.4

    def call(place, make, *arguments):
        nonlocal spent
        # A size follows from the place in a conversation, so different sessions have calls with equal counts.
        tokens, n = 100 * (place + 1), next(clock)
        spent += tokens
        fields = {"id": "relay"} if relay else {"requestId": f"req_{n}"}
        return make(n, *arguments, tokens=tokens, **fields)

    for number in range(dice.randint(2, 5)):
        session = f"s{number}"
        main, turns = Claude(session), []
        if histories and dice.random() < 0.7:
            source = dice.choice(histories)
            start = dice.choice((0, dice.randrange(len(source))))
            turns = source[start : dice.randint(start + 1, len(source))]
        for _ in range(dice.randint(1, 3)):
            replies = [line["message"] for turn in turns for line in turn if line["type"] == "assistant"]
            place = replies[-1]["usage"]["input_tokens"] // 100 if replies else 0
            turn = [main.user(next(clock), "go on")]
            if dice.random() < 0.3:
                id = f"a{next(clock)}"
                child = Claude(session, isSidechain=True, agentId=id)
                turn.append(call(place, main.spawn, f"t{id}", id))
                lines = [child.user(next(clock), id), call(0, child.reply)]
                files[f"{session}/subagents/agent-{id}.jsonl"] = lines
                copy = {"type": "agent_progress", "agentId": id, "message": lines[1]}
                turn += [main.line(next(clock), "progress", data=copy)] * (dice.random() < 0.5)
                turn.append(main.result(next(clock), f"t{id}", agentId=id))
            else:
                turn.append(call(place, main.reply))
            turns.append(turn)
        histories.append(turns)
        files[f"{session}.jsonl"] = [line | {"sessionId": session} for turn in turns for line in turn]
    return files, spent


def codex_world(dice, slowly=False):
    """Forks and children at any depth, which may replay the history that they start from."""
    files, spent, threads, clock = {}, 0, [], count(1, 5)
    for number in range(dice.randint(2, 6)):
        id, n, history, meta = f"t{number}", next(clock), [], {}
        if threads and dice.random() < 0.85:
            source, calls = dice.choice(threads)
            is_child = dice.random() < 0.6
            meta = {"parent": source} if is_child else {}
            if not is_child or dice.random() < 0.6:
                history, meta["forked_from_id"] = calls[: dice.randint(1, len(calls))], source
        lines = [*Codex.start(n, id, **meta), *(Codex.count(n + 2 * slowly, *one) for one in history)]
        for _ in range(dice.randint(1, 3)):
            tokens = dice.randrange(1, 10**6)
            history.append(((history[-1][0] if history else 0) + tokens, tokens))
            lines.append(Codex.count(next(clock), *history[-1]))
            spent += tokens
        threads.append((id, history))
        files[f"{id}.jsonl"] = lines
    return files, spent


def pi_world(dice):
    files, spent, sessions, clock = {}, 0, [], count(1)
    for number in range(dice.randint(2, 5)):
        id, entries, origin = f"p{number}", [], {}
        if sessions and dice.random() < 0.8:
            source, earlier = dice.choice(sessions)
            entries, origin = earlier[: dice.randint(1, len(earlier))], {"parentSession": f"/old/{source}.jsonl"}
        header = Prime.header(next(clock), id, **origin)
        for _ in range(dice.randint(1, 3)):
            entries.append(Prime.reply(next(clock), tokens := dice.choice((100, 200))))
            spent += tokens
        sessions.append((id, entries))
        files[f"{id}.jsonl"] = [header, *entries]
    return files, spent


def slow_codex_world(dice):
    """What a thread inherits cannot be told by its time, so only the final total is promised."""
    return codex_world(dice, slowly=True)


WORLDS = pytest.mark.parametrize("world", [claude_world, codex_world, slow_codex_world, pi_world])


@WORLDS
@pytest.mark.parametrize("seed", range(60))
async def test_files_may_come_in_any_order_and_in_part(auditor, tmp_path, world, seed):
    dice = random.Random(seed)
    files, spent = world(dice)
    arrivals = [(name, len(lines)) for name, lines in files.items()]
    # A thread has written what its children inherit before they exist.
    growing = [
        (name, whole) for name, whole in arrivals if f'"parent_thread_id": "{name[:-6]}"' not in json.dumps(files)
    ]
    arrivals += [(name, dice.randint(1, whole)) for name, whole in growing if dice.random() < 0.3]
    dice.shuffle(arrivals)
    written = {}
    for name, length in arrivals:
        written[name] = max(length, written.get(name, 0))
        path = write(tmp_path / name, *files[name][: written[name]])
        if dice.random() < 0.7:
            await auditor.load(dice.choice((path, tmp_path)))
            assert (await auditor.bill()).input <= spent or world is slow_codex_world
    await auditor.load(tmp_path)
    bill = await auditor.bill()
    assert (bill.input, bill.missing) == (spent, ())


@WORLDS
@pytest.mark.parametrize("seed", range(20))
async def test_an_import_that_stops_anywhere_leaves_a_lower_bound(auditor, tmp_path, monkeypatch, world, seed):
    dice = random.Random(seed)
    files, spent = world(dice)
    for name, lines in files.items():
        write(tmp_path / name, *lines)
    holder, name = dice.choice(((builder.Builder, "_add"), (shared_calls, "record"), (importing, "conclude")))
    real, left = getattr(holder, name), iter(range(dice.randrange(8 if name == "_add" else 2)))

    def stopping(*arguments):
        if next(left, None) is None:
            raise asyncio.CancelledError
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(holder, name, stopping)
        await asyncio.wait([asyncio.ensure_future(auditor.load(tmp_path))])
    assert (await auditor.bill()).input <= spent
    await auditor.load(tmp_path)
    bill = await auditor.bill()
    assert (bill.input, bill.missing) == (spent, ())
