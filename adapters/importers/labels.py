"""An imported session's labels. `project` and `branch` follow its calls, and the user's own hold for all of it."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from operator import itemgetter

from rlmlog.adapters.importers.logged_steps import LoggedSteps
from rlmlog.adapters.importers.projects import Projects
from rlmlog.adapters.importers.steps import Workplace
from rlmlog.core.events import ROOT, Body, Configured, Event
from rlmlog.core.text import MAX_LABEL

SOURCE, SOURCE_CHANGED = "source", "source_changed"
OF_A_PLACE = ("project", "branch")
_GIVEN = "labels/given"
"""Starts the key of a commit in which the user sets labels. It goes on with those of `OF_A_PLACE` among them."""

_Labels = dict[str, str]
_Period = tuple[int, _Labels]
"""Labels, and the first seq that they hold for."""


class Labels:
    """Each method gives the events that bring the log up to date, and takes them to be staged at once."""

    def __init__(self, logged: LoggedSteps, format: str = "", workplace: Workplace | None = None) -> None:
        self._erasures, self._format, self._home = logged.erasures, format, workplace
        self._projects = Projects()
        self._places: dict[Workplace | None, _Labels] = {}
        self._periods: list[_Period] = []
        self._given: set[str] = set()
        self._last: _Labels | None = None
        for event in logged.settings:
            if (event.key or "").startswith(_GIVEN):
                self._given.update((event.key or "").split("/")[2:])
            if isinstance(labels := (event.body.data or {}).get("labels"), dict):
                self._hold(getattr(event, "since", None) or event.seq, labels)
        self._of_place(None)

    @property
    def _current(self) -> _Labels:
        return self._periods[-1][1] if self._periods else {}

    def at_start(self) -> _Labels:
        self._hold(1, self._moved({SOURCE: self._format}, None))
        return self._current

    def catch_up(self, calls: Iterable[tuple[int, Workplace | None]], seq: int) -> list[Event]:
        """`calls` has the seq and the place of each call that the log has already. `seq` is the next event's."""
        calls = sorted(calls, key=itemgetter(0))
        for start, place in [(1, None), *calls]:
            held = self._at(start)
            for key, value in self._of_place(place).items():
                self._erasures.learn(held.get(key, ""), value)
        known = {key for _, labels in self._periods for key in labels}
        if SOURCE in known and known >= self._of_place(None).keys():
            return []
        periods: list[_Period] = []
        labels = {SOURCE: self._format, **self._current}
        for start, place in [(1, None), *calls]:
            if (labels := self._moved(labels, place)) != (periods[-1][1] if periods else None):
                periods.append((start, labels))
        return self._rewrite(periods, seq)

    def follow(self, place: Workplace | None, seq: int) -> list[Event]:
        """For a call that is made there."""
        if self._of_place(place) is self._last:
            return []
        labels, self._last = self._moved(self._current, place), self._of_place(place)
        return self._rewrite([(seq, labels)], seq) if labels != self._current else []

    def give(self, given: Mapping[str, str], seq: int) -> tuple[list[Event], str]:
        """The events that set these for the whole session, and their commit's key."""
        for _, labels in self._periods:
            for key, value in given.items():
                self._erasures.learn(labels.get(key, ""), value)
        given = {key: self._erasures.mask_parts(value) for key, value in given.items()}
        pinned = [key for key in OF_A_PLACE if key in given and key not in self._given]
        self._given.update(pinned)
        if any(labels.get(key, value) != value for _, labels in self._periods for key, value in given.items()):
            periods = [(start, labels | given) for start, labels in self._periods]
        else:  # A key's first value holds for all that came before.
            periods = [(seq, self._current | given)] if pinned or given.keys() - self._current.keys() else []
        return self._rewrite(periods, seq), "/".join([_GIVEN, *pinned])

    def _of_place(self, place: Workplace | None) -> _Labels:
        if place not in self._places:
            at = place or self._home or Workplace()
            values = zip(OF_A_PLACE, (self._projects.of(at), at.branch.removeprefix("refs/heads/")), strict=True)
            fitted = ((key, "".join(filter(str.isprintable, value))[:MAX_LABEL]) for key, value in values)
            self._places[place] = {key: value for key, value in fitted if value}
        return self._places[place]

    def _moved(self, labels: _Labels, place: Workplace | None) -> _Labels:
        there = {key: self._erasures.mask_parts(value) for key, value in self._of_place(place).items()}
        moved = labels | {key: value for key, value in there.items() if key not in self._given}
        if "branch" not in there.keys() | self._given and moved.get("project") != labels.get("project"):
            moved.pop("branch", None)
        return moved

    def _at(self, seq: int) -> _Labels:
        after = bisect_right(self._periods, seq, key=itemgetter(0))
        return self._periods[max(after - 1, 0)][1] if self._periods else {}

    def _hold(self, start: int, labels: _Labels) -> None:
        while self._periods and self._periods[-1][0] >= start:
            self._periods.pop()
        self._periods.append((start, labels))

    def _rewrite(self, periods: list[_Period], seq: int) -> list[Event]:
        for period in periods:
            self._hold(*period)
        return [
            Configured(agent=ROOT, since=start if start < seq else None, body=Body(data={"labels": labels}))
            for start, labels in periods
        ]
