"""When a writer saves the folded state as a snapshot, from which the next reader starts."""

from rlmlog.projections.state import State
from rlmlog.runtime.log.caches import CacheCodec

SNAPSHOTS = CacheCodec(State, version=4)
# A snapshot is due after this many events or bytes, or later for a large state, so that its cost per event is bounded.
SNAPSHOT_EVENTS = 10_000
_SNAPSHOT_BYTES = 16 * 2**20
_SNAPSHOT_BYTES_PER_EVENT = 1000


class SnapshotSchedule:
    """The seq and size of the last snapshot, and how much has been written since."""

    def __init__(self, seq: int = 0) -> None:
        self._seq = seq
        self._size = self.bytes_since = 0

    def pack_if_due(self, state: State, *, closing: bool = False) -> bytes | None:
        """One is due sooner on closing, as it may then serve many readers."""
        least, last_size = (max(SNAPSHOT_EVENTS // 5, 1), 0) if closing else (SNAPSHOT_EVENTS, self._size)
        many = state.seq - self._seq >= max(least, last_size // _SNAPSHOT_BYTES_PER_EVENT)
        if not many and self.bytes_since < max(_SNAPSHOT_BYTES, 2 * last_size):
            return None
        snapshot = SNAPSHOTS.pack(state)
        self._seq, self._size, self.bytes_since = state.seq, len(snapshot or b""), 0
        return snapshot
