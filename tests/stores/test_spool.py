import os
import resource
import subprocess
import sys

import pytest

from rlmlog.stores import spool

RECORDS = [bytes([number]) * (number % 7) for number in range(100)]


@pytest.mark.parametrize("folder", [".", "missing"])
def test_records_read_back_from_a_file_with_no_name_or_else_from_memory(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 20)
    monkeypatch.setattr(spool, "_folder", lambda: tmp_path / folder)
    kept, open_files = spool.Spool(), len(os.listdir("/dev/fd"))
    assert [kept.append(record) for record in RECORDS] == [*range(100)]
    assert ([*kept], kept[-1], kept[5:9]) == (RECORDS, RECORDS[-1], RECORDS[5:9])
    assert (os.listdir(tmp_path), len(os.listdir("/dev/fd"))) == ([], open_files + (folder == "."))
    del kept
    assert len(os.listdir("/dev/fd")) == open_files


def test_what_a_full_disk_does_not_take_stays_in_memory():
    program = """if True:
        from rlmlog.stores import spool
        spool.IN_MEMORY_BYTES = 300
        kept, records = spool.Spool(), [b"%9d" % n for n in range(500)]
        for record in records:
            kept.append(record)
        assert [*kept] == records"""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    subprocess.run([sys.executable, "-B", "-c", program], preexec_fn=limit, check=True)
