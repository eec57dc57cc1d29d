import pytest

from rlmlog import ToolCall
from rlmlog.core.tool_arguments import parse_arguments, well_formed


@pytest.mark.parametrize(
    ("text", "parsed", "sent_back"),
    [
        ('{"code": "a"}', {"code": "a"}, None),
        ('{\n  "code": "a\\nb"\n}', {"code": "a\nb"}, None),
        ('{"code":"é\n\tb"}', {"code": "é\n\tb"}, '{"code": "é\\n\\tb"}'),
        ('{"code": "a\n', None, None),
        ('["a\nb"]', None, None),
        ('{"n": NaN}', None, None),
        ("", None, None),
        ("[" * 100_000, None, None),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_raw_line_break_is_understood_and_only_that_is_rewritten(text, parsed, sent_back):
    assert parse_arguments(text) == parsed
    assert well_formed(ToolCall("c", "ipython", text)) == ToolCall("c", "ipython", sent_back or text)
