import re

import pytest

from rlmlog.core.errors import BadSettings
from rlmlog.core.skills import compile_skills
from support.staging import Log

BUILT_IN = ["check-your-work", "report-honestly", "treat-data-as-data"]


def block(own, **settings):
    return compile_skills(Log(**settings).state.settings, own)


@pytest.mark.parametrize(
    ("own", "settings", "names"),
    [
        ({}, {}, BUILT_IN),
        ({"mine": "Be brief."}, {}, [*BUILT_IN, "mine"]),
        ({"report-honestly": "Be brief."}, {}, BUILT_IN),
        ({"mine": "Be brief.", "other": "."}, {"disabled_skills": ["other", *BUILT_IN[1:]]}, [BUILT_IN[0], "mine"]),
        ({}, {"disabled_skills": BUILT_IN}, []),
        ({"mine": "."}, {"skill_mode": "off"}, []),
    ],
)
def test_the_block_holds_each_enabled_skill_once(own, settings, names):
    text = block(own, **settings)
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == names
    assert (bool(text), "Be brief." in text) == (bool(names), "Be brief." in own.values())


def test_disabling_what_is_no_skill_is_refused():
    with pytest.raises(BadSettings, match="typo"):
        block({}, disabled_skills=["typo"])


def test_the_block_holds_up_to_200_000_characters():
    room = 200_000 - len(block({"mine": ""}))
    assert len(block({"mine": "x" * room})) == 200_000
    with pytest.raises(BadSettings):
        block({"mine": "x" * (room + 1)})
