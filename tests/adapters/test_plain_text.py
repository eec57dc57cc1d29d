import pytest

from rlmlog.adapters.presentation.plain_text import one_line


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("ls" + " " * 100 + "; make", "ls ; make"),
        ("\n" * 100 + "make", "make"),
        ("ls" + " " * 100 + "; make install", "ls ; make…"),
        ("a " * 100, "a a a a a…"),
        ("0123456789\n", "0123456789"),
        ("0123456789x", "012345678…"),
    ],
)
def test_white_space_hides_nothing_that_follows_it(text, line):
    assert one_line(text, 10) == line
