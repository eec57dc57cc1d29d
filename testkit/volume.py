"""A file system in memory that knows what a power cut could take from it."""

from collections.abc import Iterator
from random import Random

_BLOCK_SIZES = (16, 128, 512, 4096)


class File:
    """`data` is what processes see, `durable` what is on the medium, and `unsynced` the ranges written since a sync."""

    def __init__(self, inode: int) -> None:
        self.inode, self.version = inode, 0
        self.data, self.durable = bytearray(), bytearray()
        self.unsynced: list[tuple[int, int]] = []

    def write(self, offset: int, data: bytes) -> None:
        if offset > len(self.data):
            _resize(self.data, offset)
        self.data[offset : offset + len(data)] = data
        self.unsynced.append((offset, offset + len(data)))
        self.version += 1

    def truncate(self, size: int) -> None:
        _resize(self.data, size)
        self.version += 1

    def sync(self) -> None:
        self._persist(len(self.data), self.unsynced)

    def fail_sync(self) -> None:
        """As in Linux, the pages stay readable but count as clean, so no later fsync writes them."""
        self.unsynced = []

    def lose_power(self, dice: Random) -> None:
        size, kept = len(self.data), self.unsynced
        low = min((start for start, _ in kept), default=size)
        if low < size or size != len(self.durable):
            match dice.choice(("keep", "drop", "zero", "cut", "reorder", "reorder")):
                case "drop":
                    size, kept = len(self.durable), []
                case "zero":
                    kept = []
                case "cut":
                    cut = low + cut_point(self.data[low:], dice)
                    size = max(cut, len(self.durable))
                    kept = [(start, min(end, cut)) for start, end in kept]
                case "reorder":
                    size = dice.choice((size, max(size, len(self.durable))))
                    kept = [block for block in _blocks(kept, dice.choice(_BLOCK_SIZES)) if dice.random() < 0.7]
        self._persist(size, kept)
        self.data = self.durable.copy()

    def _persist(self, size: int, ranges: list[tuple[int, int]]) -> None:
        _resize(self.durable, size)
        for start, end in ranges:
            end = min(end, size, len(self.data))
            self.durable[start:end] = self.data[start:end] if start < end else b""
        self.unsynced = []


class Directory:
    def __init__(self, inode: int) -> None:
        self.inode = inode
        self.entries: dict[str, File | Directory] = {}
        self.durable: dict[str, File | Directory] = {}

    def sync(self) -> None:
        self.durable = dict(self.entries)

    def lose_power(self, dice: Random) -> None:
        """Each entry that changed since the last sync keeps either its old or its new state, at random."""
        names = {**self.durable, **self.entries}
        found = {name: dice.choice((self.durable, self.entries)).get(name) for name in names}
        self.entries = {name: node for name, node in found.items() if node}
        self.sync()
        for node in self.entries.values():
            node.lose_power(dice)


class Volume:
    def __init__(self) -> None:
        self.root = Directory(0)
        self.inodes = 0

    def new_inode(self) -> int:
        self.inodes += 1
        return self.inodes

    def copy(self) -> "Volume":
        """A copy of the files as processes see them now, to examine without syncing or repairing the original."""
        copy = Volume()
        copy.root, copy.inodes = _copy_directory(self.root), self.inodes
        return copy


def cut_point(data: bytes | bytearray, dice: Random) -> int:
    """Where to cut these bytes short. The ends of lines are where readers go wrong, so they are favoured."""
    cut = dice.randint(0, len(data))
    line_end = data.find(b"\n", cut)
    return line_end + dice.randint(0, 1) if line_end >= 0 and dice.random() < 0.5 else cut


def _copy_directory(directory: Directory) -> Directory:
    copy = Directory(directory.inode)
    for name, node in directory.entries.items():
        if isinstance(node, Directory):
            copy.entries[name] = _copy_directory(node)
        else:
            copy.entries[name] = file = File(node.inode)
            file.data, file.version = node.data.copy(), node.version
    return copy


def _blocks(ranges: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    for start, end in ranges:
        for block in range(start - start % size, end, size):
            yield max(block, start), min(block + size, end)


def _resize(data: bytearray, size: int) -> None:
    data[size:] = bytes(max(size - len(data), 0))
