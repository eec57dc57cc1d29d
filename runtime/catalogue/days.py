"""Days in the user's time zone, over times that are stored in UTC."""

from bisect import bisect_left
from datetime import UTC, date, datetime, timedelta, tzinfo
from time import localtime
from typing import NamedTuple, Self

from rlmlog.core.errors import InvalidInput
from rlmlog.runtime.catalogue.rows import QUARTER_HOUR
from rlmlog.runtime.log.clock import timestamp

Day = date | str | None
Zone = tzinfo | str | None
_DAY, _WEEK = 86_400, 7 * 86_400
_FIRST_DAY, _LAST_DAY = date(1, 1, 3), date(9999, 12, 29)
"""In every zone these still have a time in UTC."""


class Period(NamedTuple):
    """From the start of one day to the end of another. A `zone` of None is the machine's."""

    since: date | None
    until: date | None
    zone: tzinfo | None

    @classmethod
    def of(cls, since: Day = None, until: Day = None, tz: Zone = None) -> Self:
        first, last = checked_day(since, "since"), checked_day(until, "until")
        if first and last and first > last:
            raise InvalidInput(f"since {first} is after until {last}: swap them")
        return cls(first, last, _zone(tz))

    @property
    def is_bounded(self) -> bool:
        return bool(self.since or self.until)

    @property
    def start(self) -> int:
        """In seconds since 1970."""
        return self.start_of(self.since or _FIRST_DAY)

    @property
    def end(self) -> int:
        """The first second that is outside."""
        return self.start_of(min(self.until or _LAST_DAY, _LAST_DAY) + timedelta(1))

    @property
    def times(self) -> tuple[str, str]:
        """The start and the end, as events give their times."""
        return as_time(self.start) if self.since else "", as_time(self.end) if self.until else "~"

    def start_of(self, day: date) -> int:
        day = min(max(day, _FIRST_DAY), _LAST_DAY)
        return int(datetime(day.year, day.month, day.day, tzinfo=self.zone).timestamp())

    def local(self, at: str) -> str:
        """An event's time to the minute, for people."""
        try:
            return datetime.fromisoformat(at).astimezone(self.zone).isoformat(" ")[:16]
        except (ValueError, OverflowError):
            return at[:16]

    def day_number(self, epoch: str) -> str:
        """SQL for the local day of a time in seconds, as `date.toordinal` counts. SQLite knows no time zones."""
        week = int(datetime(datetime.now(UTC).year + 2, 1, 1, tzinfo=UTC).timestamp())
        offset, cases = self._offset(week), []
        while week > 0:
            if (earlier := self._offset(week - _WEEK)) != offset:
                quarters = range(week - _WEEK, week + 1, QUARTER_HOUR)
                change = quarters[bisect_left(quarters, True, key=lambda time: self._offset(time) != earlier)]
                cases.append(f"WHEN {epoch} >= {change} THEN {offset}")
            offset, week = earlier, week - _WEEK
        shift = f"CASE {' '.join(cases)} ELSE {offset} END" if cases else offset
        return f"(({epoch} + {shift} + {date(1970, 1, 1).toordinal() * _DAY}) / {_DAY})"

    def _offset(self, time: int) -> int:
        if self.zone is None:
            return localtime(time).tm_gmtoff
        return (datetime.fromtimestamp(time, self.zone).utcoffset() or timedelta()) // timedelta(seconds=1)


def as_time(epoch: int) -> str:
    return timestamp(datetime.fromtimestamp(epoch, UTC))


def checked_day(given: Day, what: str) -> date | None:
    try:
        if isinstance(given, datetime):
            raise TypeError  # Spend is counted by the day, so a time could not be honoured.
        return given if given is None or isinstance(given, date) else date.fromisoformat(given)
    except (TypeError, ValueError):
        raise InvalidInput(f"{what} must be a date, or text such as 2027-01-31, not {given!r:.60}") from None


def _zone(given: Zone) -> tzinfo | None:
    if given is None or isinstance(given, tzinfo):
        return given
    from zoneinfo import ZoneInfo

    try:
        return UTC if given in ("UTC", "utc", "Z") else ZoneInfo(given)
    except (LookupError, ValueError, TypeError, OSError):
        raise InvalidInput(f"{given!r:.60} is no time zone: give a name such as UTC or Europe/Paris") from None
