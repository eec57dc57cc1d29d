"""Finding and reading lines in a JSONL log without loading it."""

import codecs
import io
from collections.abc import Iterator

from rlmlog.core.format.lines import MAX_LINE, seq_of
from rlmlog.core.format.scanner import durable_mark
from rlmlog.stores.disk import Disk

_FIRST_READ = 16 * 1024
_LARGEST_READ = 256 * 1024


class LineFile:
    """The first `size` bytes of an open file."""

    def __init__(self, disk: Disk, fd: int, size: int) -> None:
        self._disk, self._fd, self.size = disk, fd, size

    def batches(self, offset: int) -> Iterator[list[bytes]]:
        """Raw lines, ends included. Reads start small, for callers that want one event."""
        pieces: list[bytes] = []
        length, held = _FIRST_READ, 0
        while chunk := self._disk.read(self._fd, offset, max(min(length, self.size - offset), 0)):
            offset += len(chunk)
            length = min(length * 2, _LARGEST_READ)
            lines = io.BytesIO(chunk).readlines()
            unfinished = b"" if lines[-1].endswith(b"\n") else lines.pop()
            if lines:
                lines[0] = b"".join([*pieces, lines[0]])
                pieces, held = [], 0
                yield _parted(lines) if b"\0" in chunk or b"\0" in lines[0] else lines
            pieces.append(unfinished)
            held += len(unfinished)
            if held > 2 * MAX_LINE:
                yield [b"".join(pieces)]
                pieces, held = [], 0
        if held:
            yield _parted([b"".join(pieces)])

    def lines(self, offset: int) -> Iterator[tuple[int, bytes]]:
        for batch in self.batches(offset):
            for line in batch:
                yield offset, line
                offset += len(line)

    def find(self, seq: int) -> int:
        """Where event `seq` starts, or else the first event after it; `size` if there is none."""
        low = len(codecs.BOM_UTF8) if self._disk.read(self._fd, 0, 3) == codecs.BOM_UTF8 else 0
        if seq <= 1:
            return low
        high = self.size
        while high - low > _FIRST_READ:
            middle = (low + high) // 2
            offset, found = self._next_event(middle)
            if found is not None and found <= seq and offset < high:
                low = offset
            else:
                high = middle
        return next((offset for offset, line in self.lines(low) if (seq_of(line) or 0) >= seq), self.size)

    def end_of(self, seq: int) -> int:
        """Where the line after event `seq` starts."""
        offset = self.find(seq)
        return next((start + len(line) for start, line in self.lines(offset) if line.strip()), offset) if seq else 0

    def last_durable_mark(self) -> int:
        """The last seq that the file's own lines say is durable."""
        window = _FIRST_READ // 4
        while True:
            # Only whole lines: the first may start inside a body.
            start = self._next_event(self.size - window)[0] if window < self.size else 0
            marks = [mark for _, line in self.lines(start) if (mark := durable_mark(line)) is not None]
            if marks or not start:
                return max(marks, default=0)
            window *= 4

    def _next_event(self, inside: int) -> tuple[int, int | None]:
        while chunk := self._disk.read(self._fd, inside, max(min(_FIRST_READ // 4, self.size - inside), 0)):
            newline = chunk.find(b"\n")
            if newline >= 0:
                start = inside + newline + 1
                return start, seq_of(self._disk.read(self._fd, start, 128))
            inside += len(chunk)
        return self.size, None


def _parted(lines: list[bytes]) -> list[bytes]:
    """A last event that lacks its newline gets it with the next append, which a power cut can turn into zeros."""
    parted = []
    for line in lines:
        end = line.find(b"\0")
        parted += [line[:end], line[end:]] if end > 0 and line.endswith(b"}", 0, end) else [line]
    return parted
