import io
import json
import random

import pytest

from rlmlog.core.spellings import Spellings


@pytest.mark.parametrize(
    ("secret", "written", "left"),
    [
        ("a&b<c>", r'{"k":"a\u0026b\u003Cc\u003e!"}', '{"k":"#!"}'),
        ("AWS/key", r"x AWS\/key AWS/key", "x # #"),
        ("pé😀s", r"\np\u00E9\uD83D\ude00s\n p\xe9\U0001f600s", r"\n#\n #"),
        ("it's\n", r"'it\'s\n'", "'#'"),
        ("C:\\new", r'"C:\\new" C:\new', '"#" #'),
        ("abcd", r"ab\cd \u0061bc", r"ab\cd \u0061bc"),
        ("abab", "ababab abababab", "#ab ##"),
    ],
)
def test_only_the_spelling_is_replaced(secret, written, left):
    assert Spellings([secret]).replace("#", written) == left


def test_texts_that_overlap_leave_no_part_of_either():
    assert Spellings(["abcd", "cdef"]).replace("#", "<abcdef>") == "<#>"


@pytest.mark.parametrize("seed", range(30))
def test_a_text_is_found_under_three_levels_of_any_json_encoder(seed):
    dice = random.Random(seed)

    def encoded(text):
        def spelt(character):
            units = character.encode("utf-16-be").hex(" ", 2).split()
            escaped = "".join(rf"\u{dice.choice([unit, unit.upper()])}" for unit in units)
            return dice.choice([escaped, json.dumps(character, ensure_ascii=False)[1:-1]])

        return "".join(map(spelt, text))

    secret = "S" + "".join(dice.choices('az/&"\\\n\té😀', k=12)) + "Z"
    written = f"before {secret} after"
    for levels in (1, 2, 3):
        written = encoded(written)
        left = Spellings([secret]).replace("#", written)
        for _ in range(levels):
            left = json.loads(f'"{left}"')
        assert left == "before # after"


@pytest.mark.parametrize("split", ["sk-\x1b[01;31m\x1b[Klive\x1b[m\x1b[K-4f9a", "s\x1b[1mk-li\x1b[0mve-4\x1b[32mf9a"])
def test_colour_codes_inside_a_text_hide_it_neither_in_output_nor_in_a_file(split):
    spellings = Spellings(["sk-live-4f9a"])
    assert spellings.replace("*", f"\x1b[1mkey {split}.") == "\x1b[1mkey *."
    assert spellings.are_in(io.BytesIO(f"{' ' * 5000}{split}\n".encode()).read)
    assert not spellings.are_in(io.BytesIO(split.replace("9", "8").encode()).read)
