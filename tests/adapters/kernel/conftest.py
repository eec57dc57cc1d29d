import asyncio
import os
import time

import psutil
import pytest

from rlmlog.adapters.kernel.pool import KernelPool
from rlmlog.core.ports.kernels import KernelSpec


class Host:
    """Records calls. An answer is data, or an async function of the arguments."""

    def __init__(self, **answers):
        self.answers = answers
        self.calls = []

    async def __call__(self, method, arguments):
        self.calls.append((method, arguments))
        answer = self.answers[method]
        return await answer(**arguments) if callable(answer) else answer


class Bench:
    """Starts kernels for one test, all with the same directory."""

    def __init__(self, pool, tmp_path):
        self.pool, self.cwd, self.directory = pool, tmp_path, tmp_path / "agents" / "root"
        self.host = Host()
        self.kernels = []

    def spec(self, **changes):
        return KernelSpec(**{"directory": self.directory, "cwd": str(self.cwd), "depth": 0, "max_depth": 1, **changes})

    async def start(self, host=None, **changes):
        kernel = await self.pool.start(self.spec(**changes), host or self.host)
        self.kernels.append(kernel)
        return kernel


@pytest.fixture(scope="module")
def kernel_env():
    return {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "PYTHONPATH")}


@pytest.fixture(scope="module")
async def pools(kernel_env):
    async with KernelPool(kernel_env) as forking, KernelPool(kernel_env, fork=False) as cold:
        yield {"fork": forking, "cold": cold}


@pytest.fixture
async def bench(request, pools, tmp_path):
    bench = Bench(pools[getattr(request, "param", "fork")], tmp_path)
    yield bench
    await asyncio.gather(*(kernel.close() for kernel in bench.kernels))


@pytest.fixture
async def kernel(bench):
    return await bench.start()


@pytest.fixture
def run():
    async def run(kernel, code):
        result = await kernel.execute(code, 60)
        assert result.outcome == "ok", result.text
        return result.text.strip()

    return run


@pytest.fixture
def eventually():
    async def eventually(holds):
        deadline = time.monotonic() + 20
        while not holds():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    return eventually


@pytest.fixture
def running():
    def running(pids):
        statuses = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
        return [pid for pid in pids if statuses.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]

    return running
