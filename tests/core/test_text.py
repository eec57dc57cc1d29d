from dataclasses import make_dataclass
from functools import reduce

import pytest

from rlmlog.core.errors import InvalidInput
from rlmlog.core.text import check_label, check_session_id, check_text, map_strings, plain, valid_unicode


def nested(levels):
    return reduce(lambda inner, level: [inner] if level % 2 else {"k": inner}, range(levels), 0)


@pytest.mark.parametrize("id", ["a", "Z", "7", "_", "a_.@+=:-", "x" * 128])
def test_session_ids(id):
    assert check_session_id(id) == id


@pytest.mark.parametrize("id", ["", "x" * 129, *(f"{first}a" for first in ".@+=:-"), "a/b", "a b", "a\n", "é", None])
def test_what_is_no_session_id(id):
    with pytest.raises(InvalidInput):
        check_session_id(id)


@pytest.mark.parametrize("label", ["", "x" * 257, "a\tb", 7])
def test_a_label_is_a_short_printable_string(label):
    with pytest.raises(InvalidInput):
        check_label(label, "it")


def test_text_is_limited_to_32_mi_characters():
    assert len(check_text("é" * 33_554_432, "it")) == 33_554_432
    with pytest.raises(InvalidInput):
        check_text("x" * 33_554_433, "it")


@pytest.mark.parametrize(
    ("data", "expected"),
    [(None, None), ({1: 0.5}, {"1": 0.5}), (make_dataclass("R", ["n"])(4), {"n": 4}), (nested(100), nested(100))],
)
def test_json_like_data_becomes_plain(data, expected):
    assert plain(data) == expected


@pytest.mark.parametrize("data", [nested(101), nested(5000), object(), {"k": float("nan")}, (float("inf"),)])
def test_other_data_is_refused(data):
    with pytest.raises(InvalidInput):
        plain(data)


def test_a_rewrite_reaches_every_string_and_key():
    data = {"é\ud800": ["\udfff😀", ("\udc00", 1, None)]}
    assert map_strings(data, valid_unicode) == {"é\ufffd": ["\ufffd😀", ["\ufffd", 1, None]]}
