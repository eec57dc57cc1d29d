"""The lines here are written from docs/log-format.md, not by rlmlog's encoder."""

import json
from hashlib import sha256

import pytest

from rlmlog.core.errors import DamagedLog, NewerFormat
from rlmlog.core.format.scanner import Scanner, Tail

TAIL = b'","body":{"salt":"5a17","text":"Hi"}}'
ERASED = b'","erased":"' + sha256(TAIL).hexdigest().encode() + b'"}'


def written(*later, format=1):
    """A session's start, then an event for each dict of head fields. Each is synced before the next by default."""
    lines, previous = [], b"0" * 64
    for seq, fields in enumerate([{"type": "session_started", "format": format, "mode": "run"}, *later], 1):
        head = {"type": "resumed", "seq": seq, "at": "", "agent": "root", **fields}
        head["synced"] = head.pop("synced", seq - 1)
        head = json.dumps(head, separators=(",", ":")).encode()[:-1]
        previous = sha256(previous + head + sha256(TAIL).digest()).hexdigest().encode()
        lines.append(head + b',"hash":"' + previous + TAIL)
    return lines


@pytest.fixture(params=[1, 100], ids=["line by line", "at once"])
def scan(request):
    def scan(lines, tears=True):
        scanner, size = Scanner("s", bodies=True, tears=tears), request.param
        events = [event for at in range(0, len(lines), size) for event in scanner.feed(lines[at : at + size])[0]]
        return events, scanner.end()

    return scan


def damaged_at(scan, lines, **options):
    with pytest.raises(DamagedLog) as caught:
        scan(lines, **options)
    return caught.value.seq


@pytest.mark.parametrize(("count", "whole"), [(0, 0), (1, 1), (2, 1), (3, 1), (4, 4)])
def test_a_commit_counts_only_when_it_is_whole(scan, count, whole):
    lines = written({"more": True}, {"more": True, "synced": 1}, {"synced": 1})[:count]
    events, tail = scan(lines)
    assert [(event.seq, event.text) for event in events] == [(seq + 1, "Hi") for seq in range(whole)]
    assert tail == (Tail(1, len(b"".join(lines[1:])), False) if count > whole else None)
    if tail:
        assert damaged_at(scan, lines, tears=False) == count + 1
    else:
        assert scan(lines, tears=False) == (events, None)


@pytest.mark.parametrize("synced", [1, 2, 3])
@pytest.mark.parametrize(
    ("spoil", "well_formed"),
    [
        (lambda line: [line[:-9]], False),
        (lambda line: [bytes(len(line))], False),
        (lambda line: [line.replace(b"Hi", b"Ho")], True),
        (lambda line: [line.replace(b"root", b"toor")], True),
        (lambda line: [line.replace(TAIL, b'","erased":"' + b"0" * 64 + b'"}')], True),
        (lambda line: [], True),
    ],
    ids=["cut", "zeroed", "body edited", "head edited", "falsely erased", "missing"],
)
def test_a_bad_line_is_damage_if_a_later_one_saw_it_durable_and_else_a_tail(scan, spoil, well_formed, synced):
    first, second, *rest = written({}, {"synced": 1}, {"synced": synced})
    lines = [first, *spoil(second), *rest]
    assert damaged_at(scan, lines, tears=False) == 2
    if synced >= 2:
        assert damaged_at(scan, lines) == 2
    else:
        events, tail = scan(lines)
        assert (len(events), tail) == (1, Tail(1, len(b"".join(lines[1:])), well_formed))


@pytest.mark.parametrize(
    ("keep", "reason"),
    [([0, 2], "event 3 stands in its place"), ([0, 3], "does not match its hash"), ([0, 1], "missing")],
)
def test_the_error_says_what_is_wrong(scan, keep, reason):
    lines = written({"more": True}, {})
    lines.append(lines[1].replace(b"Hi", b"Ho"))
    with pytest.raises(DamagedLog, match=reason):
        scan([lines[index] for index in keep], tears=False)


def test_a_lost_line_break_does_not_hide_what_was_durable(scan):
    first, second, third = written({}, {})
    assert damaged_at(scan, [first, second + b"\0" + third]) == 2


@pytest.mark.parametrize("fields", [{"seq": 3}, {"type": "paused"}, {"type": "paused", "cause": "boredom"}])
def test_a_line_with_a_good_hash_must_still_be_the_next_valid_event(scan, fields):
    assert damaged_at(scan, written(fields)) == 2


def test_unknown_types_and_fields_are_read_but_a_newer_format_is_not(scan):
    events, tail = scan(written({"type": "novel"}, {"novel": 1}))
    assert ([event.type for event in events], tail) == (["session_started", "novel", "resumed"], None)
    with pytest.raises(NewerFormat):
        scan(written(format=2))


@pytest.mark.parametrize(("seq", "tail", "valid"), [(2, ERASED, True), (1, ERASED, False), (2, TAIL, False)])
def test_an_erased_line_must_be_listed_with_the_digest_of_its_new_tail(scan, seq, tail, valid):
    lines = written({}, {"type": "redacted", "remains": {seq: sha256(tail).hexdigest()}})
    lines[1] = lines[1].replace(TAIL, ERASED)
    if valid:
        assert [(event.erased, event.text) for event in scan(lines)[0]] == [(False, "Hi"), (True, ""), (False, "Hi")]
    else:
        assert damaged_at(scan, lines) == 2


@pytest.mark.parametrize("first", [b'{"role":"user"}', '{"type":"session_started"}'.encode("utf-16")])
def test_a_file_that_is_no_log_is_not_taken_for_a_tail_to_move_aside(scan, first):
    assert damaged_at(scan, [first]) == 1


def test_without_bodies_only_those_that_the_folds_need_are_decoded():
    lines = written({}, {"type": "configured"}, {"type": "spawned", "parent": "root"})
    events, _ = Scanner("s", bodies=False, tears=True).feed(lines)
    assert [event.text for event in events] == ["Hi", "", "Hi", "Hi"]
    assert events[-1].hash == json.loads(lines[-1])["hash"]


@pytest.mark.parametrize("body", [b'"data":{},"binary":[["gone"]]', b'"data":"a","binary":[[]]'])
def test_a_body_without_the_bytes_that_it_names_is_damage(scan, monkeypatch, body):
    monkeypatch.setitem(globals(), "TAIL", b'","body":{%b}}' % body)
    assert damaged_at(scan, written()) == 1
