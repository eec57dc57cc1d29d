import pytest

from rlmlog.core import events as e
from rlmlog.projections.fold import BrokenRule
from support.staging import Log


@pytest.mark.parametrize(("mode", "status"), [("run", "waiting"), ("embedded", "running"), ("imported", "running")])
def test_a_session_starts_once_and_has_its_roots_status_unless_paused(mode, status):
    log = Log(mode)
    log.add(e.Paused, cause="quota")
    assert (log.state.status, log.state.paused, log.root.status) == ("paused", "quota", status)
    log.add(e.Resumed)
    assert log.state.status == status
    with pytest.raises(BrokenRule):
        log.add(e.SessionStarted, format=1, mode=mode)


def test_a_change_of_settings_keeps_the_others_and_skips_those_of_a_later_release():
    log = Log(model="p/a", max_depth=2, max_spawns=5)
    log.add(e.Configured, body=e.Body(data={"model": "p/b", "max_spawns": None, "novel": 1}))
    log.add(e.Configured)  # As erasure leaves one.
    assert (log.root.model, log.state.settings.max_depth, log.state.settings.max_spawns) == ("p/b", 2, None)


@pytest.mark.parametrize(
    ("kind", "fields", "attribute", "expected"),
    [
        (e.SkillsCompiled, {}, "skills", 3),
        (e.ContextAttached, {}, "attached_context", 3),
        (e.Imported, {"source_format": "atif", "fingerprint": "f"}, "last_import", 3),
        (e.Imported, {"source_format": "atif", "fingerprint": "f"}, "fingerprint", "f"),
        (e.Titled, {}, "first_prompt", 3),
        (e.Titled, {"quotes": 1}, "first_prompt", 1),
        (e.Unknown, {"stated_type": "novel"}, "unknown_types", {"novel": 2}),
    ],
)
def test_what_is_kept_of_an_event_that_comes_twice(kind, fields, attribute, expected):
    log = Log()
    log.add(kind, **fields)
    log.add(kind, **fields)
    assert getattr(log.state, attribute) == expected
