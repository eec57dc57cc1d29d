"""What redaction must know of `body.data` that belongs to a provider or a framework."""

from typing import Any

from rlmlog.core.events import Event


class DataShape:
    """Each one is asked about the data of every event that is being changed, and passes over what is not its own."""

    def structure(self, event: Event, data: Any) -> object:
        """The parts that its owner needs to read the data at all, such as keys. A redaction may not change them."""
        return None

    def without_digests(self, event: Event, data: Any) -> Any:
        """A message's data without hashes of its text or of its request, which could confirm a guess."""
        return data
