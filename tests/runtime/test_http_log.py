"""Requests that build on earlier ones."""

import random

from rlmlog.core.events import Body, HttpRequested
from rlmlog.runtime.session import http_log
from rlmlog.runtime.session.http_log import RequestIndex, digest_of


def add(index, seq, pieces):
    base, stored = index.shortened(pieces, [*map(digest_of, pieces)])
    index.add(event := HttpRequested(seq=seq, agent="root", base=base, body=Body(data=stored)))
    return event


def test_requests_that_are_edited_in_any_way_come_back_whole_from_bases_that_are_near(monkeypatch):
    monkeypatch.setattr(http_log, "_BASES", 8)
    monkeypatch.setattr(http_log, "_MOST_FILLED_IN", 50)
    chance, written, read, sent = random.Random(0), RequestIndex(), RequestIndex(), {0: ["}"]}
    for seq in range(1, 500):
        pieces = list(sent[chance.randrange(max(seq - 12, 0), seq)])
        for _ in range(chance.randrange(4)):
            start, new = chance.randrange(len(pieces)), f"a piece of request {seq}"
            pieces[start : start + chance.randrange(3)] = chance.choice([[new], [new, "}"], pieces[-3:]])
        sent[seq] = pieces
        read.add(event := add(written, seq, pieces))
        assert event.base is None or seq - event.base <= 8
    for seq in chance.sample(range(1, 500), 499):
        assert read.digests(seq) == [*map(digest_of, sent[seq])]


def test_each_of_many_conversations_in_turn_stores_only_its_new_turn():
    index, histories = RequestIndex(), [["a long prompt that all share " * 9] for _ in range(20)]
    for seq in range(1, 1200):
        (history := histories[seq % 20]).append(new := f"the turn of request {seq}")
        stored = add(index, seq, [*history, "the same long settings", "}"]).body.data
        assert seq == 1 or [piece for piece in stored if isinstance(piece, str)] == [new]
