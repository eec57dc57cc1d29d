import json
from hashlib import sha256

import pytest

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Body, Message, ToolCall
from rlmlog.core.format import lines

HEAD = b'{"type":"message","seq":7,"at":"2027-01-31T14:30:00.000000Z","agent":"root","role":"user"'
TAIL = b'","body":{"salt":"5a17","text":"Hi"}}'


def salt():
    return "5a17"


def sealed(body, more=False):
    event = Message(seq=7, at="2027-01-31T14:30:00.000000Z", agent="root", role="user", body=body)
    return lines.seal(b"1" * 64, lines.encode_head(event), lines.encode_tail(event.body, salt), more=more, synced=6)


@pytest.mark.parametrize(("body", "tail"), [(Body("Hi"), TAIL), (Body(), b'"}')])
@pytest.mark.parametrize(("more", "end"), [(False, b',"synced":6'), (True, b',"more":true,"synced":6')])
def test_a_line_is_its_head_its_hash_and_its_tail(body, tail, more, end):
    digest = sha256(b"1" * 64 + HEAD + end + sha256(tail).digest()).hexdigest().encode()
    assert sealed(body, more) == (HEAD + end + b',"hash":"' + digest + tail, digest)


@pytest.mark.parametrize("text", ["a\nb\u2028\0", ',"hash":","body":', "\\u0041", "\ud800 \\u0041", "\ud83d\ude00"])
def test_any_string_comes_back_from_any_part_of_a_body(text):
    body = Body(text, text, (ToolCall(text, text, text),), {text: [text], "hash": text}, {"body": text})
    line, digest = sealed(body)
    _, found, tail = lines.split(line)
    assert (found, lines.decode_body(tail), lines.seq_of(line), line.count(b"\n")) == (digest, body, 7, 0)


def test_a_lone_surrogate_escapes_itself_and_each_backslash():
    stored = json.loads(sealed(Body("\ud800\\é"))[0])["body"]
    assert stored == {"salt": "5a17", "escaped": True, "text": "\\ud800\\u005cé"}


@pytest.mark.parametrize(("remains", "end"), [(Body(), b'"}'), (Body("H"), b'","body":{"salt":"5a17","text":"H"}}')])
def test_erasure_keeps_the_digest_of_the_original_tail_however_often_it_is_repeated(remains, end):
    line, _ = sealed(Body("Hi"))
    tail = b'","erased":"' + sha256(TAIL).hexdigest().encode() + end
    for before in (line, lines.erase(line, Body("other"), salt)):
        erased = lines.erase(before, remains, salt)
        assert (erased, lines.remains_digest(erased)) == (line.removesuffix(TAIL) + tail, sha256(tail).hexdigest())


def test_a_body_over_the_limit_of_a_line_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 1000)
    with pytest.raises(InvalidInput):
        sealed(Body("é" * 501))
