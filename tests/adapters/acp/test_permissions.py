"""Approvals as the protocol's permission requests, and commands from outside the client."""

import pytest
from acp import RequestError, schema

import rlmlog
from rlmlog.adapters.providers.scripted import Answer

pytestmark = pytest.mark.anyio


async def test_the_client_is_asked_before_each_cell_and_hears_of_outside_commands(own_editor):
    editor, asked = own_editor, []

    async def request_permission(session_id, tool_call, options, **_):
        announced = [update.tool_call_id for update in editor.of_kind(session_id, "tool_call")]
        asked.append((tool_call.title, tool_call.tool_call_id in announced))
        kind = "reject_once" if "evil" in tool_call.raw_input["code"] else "allow_once"
        chosen = next(option.option_id for option in options if option.kind == kind)
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen))

    editor.request_permission = request_permission
    async with editor.serving("--approve"), rlmlog.open_store(editor.store) as store:
        session = await editor.new({"policy": {"allow_git": False}})
        assert "did not allow it" in await editor.ask(session, "run evil = 1")
        assert "is not allowed" in await editor.ask(session, "run !git log --all")
        await editor.ask(session, "run await rlm('run 6 * 7', name='sums')")
        assert asked[0] == ("evil = 1", True) and asked[-1] == ("sums: 6 * 7", True)
        assert {call["status"] for call in editor.tool_calls(session)} == {"completed", "failed"}

        await rlmlog.send(store, session, "from outside")
        await editor.until(lambda: editor.messages(session)[-1] == "heard from outside")
        assert editor.messages(session, "user_message_chunk") == ["from outside"]
    decided = [event for event in await editor.events(session) if event.type == "approval_decided"]
    assert [event.outcome for event in decided] == ["denied", "allowed", "allowed", "allowed"]


async def test_the_client_hears_why_work_that_mail_began_has_stopped(own_editor):
    editor = own_editor

    async def request_permission(**_):
        raise RequestError.internal_error()

    editor.request_permission, editor.answers["hi"] = request_permission, [Answer(status=401)]
    async with editor.serving("--approve"), rlmlog.open_store(editor.store) as store:
        session = await editor.new()
        await rlmlog.send(store, session, "hi")
        await editor.until(lambda: editor.messages(session))
        await rlmlog.send(store, session, "run 1")
        await editor.until(lambda: len(editor.messages(session)) == 2)
        with pytest.raises(RequestError, match="still waits"):
            await editor.prompt(session, "well?")
        paused, unanswered = editor.messages(session)  # A prompt's own failure is told once, in its response.
    assert "HTTP 401" in paused and "request for permission" in unanswered
