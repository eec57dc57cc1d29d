import pytest

import rlmlog
from rlmlog.adapters.importers.titles import own_words
from support.transcripts import Claude, Codex, Prime, write

pytestmark = pytest.mark.anyio
main = Claude()
IDE = "<ide_opened_file>The user opened cart.py</ide_opened_file>\n"
CLEAR = "<command-name>/clear</command-name>\n<command-args></command-args>"
REVIEW = "<command-message>review</command-message><command-name>/review</command-name><command-args>7</command-args>"


async def title(auditor, *paths):
    await auditor.load(*paths)
    return (await rlmlog.sessions(auditor.store))[0].title


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<environment_context>\n<cwd>/a</cwd>\n</environment_context>", ""),
        ("# AGENTS.md instructions for /a\n\n<INSTRUCTIONS>Use tabs.</INSTRUCTIONS>", ""),
        ("This session is being continued from a previous conversation that ran out of context.", ""),
        (f"{IDE}<system-reminder>x</system-reminder> Fix it.<system-reminder>y</system-reminder>", "Fix it."),
        ("# Context from my IDE setup:\n\n## Open tabs:\n- a\n\n## My request for Codex:\nFix it.\n", "Fix it."),
        ('<skill name="s" location="/s">Steps</skill>\n\n[Image #1] Fix it.', "Fix it."),
        ("You are an AI assistant tasked with x.\nTask Description:\nFix it.\nCurrent terminal state:\n$", "Fix it."),
        ("<user_query>Fix it.</user_query>", "Fix it."),
        ("<div>Why is this red?</div>", "<div>Why is this red?</div>"),
        ("<my-button> does not render", "<my-button> does not render"),
    ],
)
def test_what_an_agent_injects_is_not_the_users_words(text, words):
    assert own_words(text) == words


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([main.user(1, "Rules", isMeta=True), main.user(2, CLEAR), main.user(3, IDE + "Fix it.")], "Fix it."),
        (
            [main.user(1, REVIEW), main.user(2, "You review", isMeta=True), main.reply(3), main.user(4, "ok")],
            "/review 7",
        ),
        ([main.user(1, IDE), main.reply(2)], ""),
        ([{"type": "summary", "summary": "Other", "leafUuid": "x"}, main.user(1, "Fix it.")], "Fix it."),
        ([{"type": "summary", "summary": "Own", "leafUuid": "u1"}, main.user(1, "Fix it.")], "Own"),
        (
            [main.user(1, "go"), {"type": "custom-title", "customTitle": "Mine"}, {"type": "ai-title", "aiTitle": "A"}],
            "Mine",
        ),
        (
            [
                *Codex.start(1, "t"),
                Codex.say(2, "user", "Rules"),
                Codex.line(3, "event_msg", type="user_message", message="Go"),
            ],
            "Go",
        ),
        ([Prime.header(0, "p"), Prime.user(1, "go"), Prime.entry(2, "session_info", name="Named")], "Named"),
    ],
)
async def test_the_title_is_the_sources_own_or_what_the_user_typed(auditor, tmp_path, lines, expected):
    assert await title(auditor, write(tmp_path / "s.jsonl", *lines)) == expected


async def test_a_title_is_written_once_and_follows_a_renaming(auditor, tmp_path):
    lines = [*Codex.start(1, "t"), Codex.say(2, "user", IDE), Codex.say(3, "user", "Fix it.")]
    path = write(tmp_path / "sessions/r.jsonl", *lines)
    assert await title(auditor, path) == "Fix it."
    write(tmp_path / "session_index.jsonl", {"id": "t", "thread_name": "Cart"}, {"id": "u", "thread_name": "Other"})
    assert await title(auditor, path) == "Cart"
    await auditor.load(write(path, *lines, Codex.say(4, "user", "more")))
    assert [event.text for event in await auditor.events("titled")] == ["", "Cart"]


async def test_erased_text_does_not_come_back_in_a_new_title(auditor, tmp_path):
    lines = [main.user(1, IDE + "Log in with swordfish")]
    await auditor.load(path := write(tmp_path / "s.jsonl", *lines))
    await rlmlog.redact(auditor.store, "s1", text="swordfish")
    assert await title(auditor, write(path, *lines, main.reply(2))) == "Log in with [redacted]"
    renamed = write(path, *lines, main.reply(2), {"type": "ai-title", "aiTitle": "Use swordfish"})
    assert await title(auditor, renamed) == "Use [redacted]"


async def test_erasing_a_whole_message_erases_the_title_that_came_from_it(auditor, tmp_path):
    first = main.user(1, IDE + "pin 1234")
    await auditor.load(path := write(tmp_path / "s.jsonl", first))
    await rlmlog.redact(auditor.store, "s1", seq=2)
    await auditor.load(write(path, first, main.reply(2)))
    assert not [event for event in await auditor.events() if "pin 1234" in event.text]
