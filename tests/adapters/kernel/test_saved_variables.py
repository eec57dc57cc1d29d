import os
import stat

import pytest

from rlmlog.adapters.kernel.pool import KernelPool
from rlmlog.core.ports.kernels import KernelError, Variables

pytestmark = pytest.mark.anyio
LIMITS = "from rlmlog.adapters.kernel import saved_variables as limits\n"


async def hydrate(bench, kernel, **changes):
    saved = await kernel.save()
    await kernel.close()
    woken = await bench.start(**changes)
    return saved, await woken.restore(), woken


async def test_variables_come_back_in_another_process_tree(bench, kernel, run, pools):
    assert await kernel.restore() is None
    bench.host.answers["spawn"] = {"rlm_child_id": "c1", "name": "n", "session_dir": "/c1", "model": "m"}
    code = """
import dataclasses, enum, functools, xml.dom.minidom
from pydantic import BaseModel
rate = 2
def _scale(n): return n * rate
@functools.lru_cache(maxsize=7)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Point:
    x: int
    def scaled(self): return _scale(self.x)
class Note(BaseModel): colour: Colour
point, note = Point(3), Note(colour=1)
items = [1]; same = items; holder = {"items": items}
handle, spawn = await rlm("task"), rlm
"""
    await run(kernel, code)
    saved = await kernel.save()
    assert (saved.lost, "rlm" in saved.kept, "_scale" in saved.kept) == ({}, False, True)
    assert os.listdir(bench.directory) == ["kernel-state.pickle"]
    assert stat.S_IMODE((bench.directory / "kernel-state.pickle").stat().st_mode) == 0o600
    bench.pool = pools["cold"]
    woken = await bench.start()
    restored = await woken.restore()
    assert (set(restored.kept), restored.lost) == (set(saved.kept), {})
    check = """
rate = 10
assert point.scaled() == 30 and isinstance(point, Point) and dataclasses.asdict(point) == {"x": 3}
assert fib(30) == 832040 and fib.cache_info().maxsize == 7
assert note.colour is Colour.RED is Note(colour=1).colour
assert same is items is holder["items"]
assert xml.dom.minidom.parseString("<a/>")
assert await spawn("again") == handle
"""
    await run(woken, check)
    assert (await woken.save()).lost == {}


async def test_files_are_reported_lost_and_never_emptied(bench, kernel, run):
    code = """
with open("work.txt", "w") as done: done.write("precious")
reading, nested, lazy, plain = open("work.txt"), [done], (n for n in "ab"), 1
"""
    await run(kernel, code)
    saved, restored, _ = await hydrate(bench, kernel)
    assert saved == restored
    assert (restored.kept, set(restored.lost)) == (("plain",), {"done", "reading", "nested", "lazy"})
    assert (bench.cwd / "work.txt").read_text() == "precious"


async def test_values_over_a_limit_are_lost_and_the_rest_is_kept(bench, kernel, run):
    code = """
import time
limits.VARIABLE_SECONDS, limits.MAX_TOTAL_BYTES = 0.5, 2**20
class Slow:
    def __reduce__(self): time.sleep(600)
big, slow, first, second, small = bytes(65 * 2**20), Slow(), b"a" * 700_000, b"b" * 700_000, 1
"""
    await run(kernel, LIMITS + code)
    saved = await kernel.save()
    assert saved.lost == {
        "big": "it is over 64 MiB",
        "slow": "it took too long",
        "second": "all variables together are over 1 MiB",
    }
    assert {"first", "small"} <= set(saved.kept)
    assert await run(kernel, "len(big) >> 20") == "65"


async def test_a_value_that_fails_to_load_costs_only_its_own_group(bench, kernel, run):
    (bench.cwd / "gone.py").write_text("class Thing: pass")
    await run(kernel, "before = [1]\nimport gone\nthing = gone.Thing()\nbox = [thing]\nafter = {'Thing': 'gone'}")
    (bench.cwd / "gone.py").unlink()
    _, restored, woken = await hydrate(bench, kernel)
    assert (restored.kept, set(restored.lost)) == (("before", "after"), {"gone", "thing", "box"})
    assert "ModuleNotFoundError" in restored.lost["thing"]
    assert await run(woken, "after") == "{'Thing': 'gone'}"


async def test_a_failed_restore_keeps_the_saved_variables(bench, kernel_env, run):
    crash = """
import os
def load(): return os.path.exists("fixed") or os._exit(9)
class Crash:
    def __reduce__(self): return load, ()
crash, kept = Crash(), 5
"""
    async with KernelPool(kernel_env) as bench.pool:
        kernel = await bench.start()
        await run(kernel, crash)
        with pytest.raises(KernelError, match="exited with status 9"):
            await hydrate(bench, kernel)
        for unrestored in bench.kernels[-1], await bench.start():
            with pytest.raises(KernelError, match="is kept as it is"):
                await unrestored.save()
        (bench.cwd / "fixed").touch()
        woken = await bench.start()
        assert "kept" in (await woken.restore()).kept
        assert "kept" in (await woken.save()).kept


async def test_a_failed_save_keeps_the_variables_saved_before(bench, kernel, run):
    await run(kernel, "value = 1")
    await kernel.save()
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); value = bytes(100_000)"
    await run(kernel, full_disk)
    with pytest.raises(KernelError, match="could not save"):
        await kernel.save()
    assert os.listdir(bench.directory) == ["kernel-state.pickle"]
    woken = await bench.start()
    await woken.restore()
    assert await run(woken, "value") == "1"


async def test_damage_is_reported_and_never_loaded(bench, kernel, run):
    await run(kernel, "word, other = 'precious', 1")
    await kernel.save()
    file = bench.directory / "kernel-state.pickle"
    file.write_bytes(file.read_bytes().replace(b"precious", b"previous"))
    assert await (await bench.start()).restore() == Variables(("other",), {"word": "its saved copy is damaged"})
    file.write_bytes(file.read_bytes()[:30])
    with pytest.raises(KernelError, match="is damaged"):
        await (await bench.start()).restore()
    assert await (await bench.start()).save() == Variables()


async def test_context_is_saved_only_once_rebound(bench, run):
    kernel = await bench.start(context="é" * 3_000_000)
    assert await run(kernel, "len(context)") == "3000000"
    saved, _, woken = await hydrate(bench, kernel, context="new")
    assert (saved, await run(woken, "context")) == (Variables(), "'new'")
    await run(woken, "context = context.upper()")
    _, _, woken = await hydrate(bench, woken, context="new")
    value, note = (await run(woken, "context")).splitlines()
    assert value == "'NEW'" and note.startswith("[host] `context` has a new value")


async def test_directory_environment_and_import_path_come_back(bench, kernel, run):
    (bench.cwd / "lib").mkdir()
    (bench.cwd / "lib" / "mine.py").write_text("value = 4")
    code = "import os, sys; sys.path.insert(0, os.path.abspath('lib')); import mine; os.environ['MODE'] = 'fast'"
    await run(kernel, f"{code}; os.mkdir('out'); os.chdir('out')")
    _, _, woken = await hydrate(bench, kernel)
    assert await run(woken, "mine.value, os.environ['MODE'], os.getcwd()[-4:]") == "(4, 'fast', '/out')"


async def test_a_private_name_whose_module_has_moved_is_reported_lost(bench, kernel, run):
    code = """
import sys, types
old = sys.modules["rlmlog.old_home"] = types.ModuleType("rlmlog.old_home")
exec("class Private: pass", vars(old))
private, plain = old.Private(), 1
"""
    await run(kernel, code)
    _, restored, _ = await hydrate(bench, kernel)
    assert "plain" in restored.kept
    assert restored.lost == dict.fromkeys(["old", "private"], "ModuleNotFoundError: No module named 'rlmlog.old_home'")
