import pytest

from rlmlog.adapters.operations.answers import answer_check
from rlmlog.adapters.operations.streamed_text import StreamedText
from rlmlog.core.masking import Secrets

KEY = "tok-9f8a7b6c5d4e3f2a1b"


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (f" <think>my {KEY}</think>to {KEY}, not to tok-9f", "to [masked], not to tok-9f"),
        ("<th is not a tag, <think> is too late", "<th is not a tag, <think> is too late"),
        ("<think>cut off", ""),
        ("<thi", "<thi"),
    ],
)
def test_however_a_reply_is_cut_into_pieces_it_shows_no_secret_and_no_thought(reply, shown):
    for size in range(1, len(reply) + 1):
        text = StreamedText(Secrets([KEY]))
        pieces = [text.take(reply[start : start + size]) for start in range(0, len(reply), size)]
        assert "".join([*pieces, text.rest()]) == shown


def test_text_that_is_a_valid_answer_is_not_read_as_something_else():
    prose = 'Use this:\n```json\n"abc"\n```\nand restart.'
    assert answer_check(str).parse(prose, False) == prose
    assert [answer_check(int | str).parse("123", is_a_str) for is_a_str in (True, False)] == ["123", 123]
    assert answer_check(list[int]).parse("Here:\n```json\n[1]\n```", False) == [1]
