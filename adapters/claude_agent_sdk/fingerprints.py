"""What each append notes in its `imported` event. A session's summary has the latest, so listing reads no log."""

from typing import NamedTuple, Self

from rlmlog.adapters.importers.session_links import LIVE, SPAN
from rlmlog.adapters.importers.steps import CALL_LINK


class Stamp(NamedTuple):
    mtime: int = 0
    """When the main transcript was last appended to, in milliseconds since 1970. It is 0 if there is none."""
    summary_seqs: tuple[int, ...] = ()
    """The entries that the SDK's summary is made from. The summary itself cuts texts short, and so could hide a part
    of one from a redaction."""

    @classmethod
    def of(cls, fingerprint: str | None) -> Self:
        if not (fingerprint and fingerprint.startswith(LIVE)):
            return cls()
        mtime, *seqs = map(int, fingerprint.removeprefix(LIVE).partition(" ")[0].split(","))
        return cls(mtime, tuple(seqs))

    def fingerprint(self, first_call: str | None, span: tuple[str, str]) -> str:
        """It goes on as an import's does, so that an import finds the calls that it shares with this session."""
        stamp = LIVE + ",".join(map(str, (self.mtime, *self.summary_seqs)))
        return f"{stamp} {CALL_LINK}{first_call} {SPAN}{span[0]}{SPAN}{span[1]}" if first_call else stamp
