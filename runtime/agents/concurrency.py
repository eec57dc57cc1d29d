"""How many model calls to have in flight: more while that makes none of them slower, and fewer on an overload."""

from typing import NamedTuple

USUAL_PLACES, MOST_PLACES = 8, 256
# A server that only queues further calls answers each more slowly. A stall limit is then never in reach.
_KEEPS_UP, _FALLS_BEHIND = 1.5, 2.5


class Start(NamedTuple):
    """What was so when a call began."""

    in_flight: int
    is_probe: bool
    backoffs: int


class Concurrency:
    """The first calls of each burst show how long one takes. Later ones are compared with those."""

    def __init__(self, stated: int | None) -> None:
        self._usual, self._most = stated or USUAL_PLACES, stated or MOST_PLACES
        self._places = float(self._usual)
        self._is_careful = False
        self._backoffs = self._begun = 0
        self._probes: list[float] = []
        self._recent = 0.0

    @property
    def places(self) -> int:
        return int(self._places)

    def begin(self, in_flight: int) -> Start:
        if not in_flight:
            self._begun, self._probes, self._is_careful = 0, [], False
        self._begun += 1
        return Start(in_flight + 1, self._begun <= USUAL_PLACES, self._backoffs)

    def answered(self, start: Start, seconds: float, is_in_demand: bool) -> None:
        self._recent = self._recent + (seconds - self._recent) / 4 if self._probes else seconds
        if start.is_probe:
            self._probes.append(seconds)
        usual = sum(self._probes) / len(self._probes) if self._probes else seconds
        if self._places < self._usual:
            self._places += 1 / self._places
        elif self._recent > _FALLS_BEHIND * usual:
            self._places = max(self._places - 1, self._usual)
        elif is_in_demand and max(self._recent, seconds) <= _KEEPS_UP * usual:
            self._places = min(self._places + (1 / self._places if self._is_careful else 1), self._most)

    def failed(self, start: Start, is_overload: bool) -> None:
        """Calls that began together fail together, and count once."""
        if start.backoffs == self._backoffs and start.in_flight > 1:
            floor = 1 if is_overload else min(self._usual, self._places)
            self._places, self._is_careful = max(self._places / 2, floor), True
            self._backoffs += 1

    def was_bold(self, start: Start) -> bool:
        """Whether a failure may be the fault of having gone beyond the usual number."""
        return start.in_flight > self._usual
