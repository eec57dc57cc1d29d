import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rlmlog.adapters.config.secrets import secrets_of
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.kernel.tool_lines import prompt_lines
from rlmlog.adapters.mcp.toolbox import McpError, open_toolbox
from rlmlog.core.errors import BadSettings
from rlmlog.core.ports.kernels import ExternalTool, OutcomeUnknown

pytestmark = pytest.mark.anyio
SERVER = str(Path(__file__).parents[1] / "acp" / "tool_server.py")
ENVIRONMENT = {"PATH": os.environ["PATH"], "SHARED": "from the host"}


async def start(servers, cwd=None):
    async with open_toolbox(servers, ENVIRONMENT, cwd):
        pass


def monitors():
    return [child for child in psutil.Process().children() if "mcp.monitor" in " ".join(child.cmdline())]


async def test_a_stdio_server_answers_fails_times_out_and_is_started_again(tmp_path):
    spec = {"command": sys.executable, "args": [SERVER], "env": {"OWN": "its own"}, "call_seconds": 2}
    async with open_toolbox({"my-tools": spec}, ENVIRONMENT, str(tmp_path)) as toolbox:

        async def call(tool, **arguments):
            return await toolbox.call("my-tools", tool, arguments)

        assert prompt_lines(toolbox.tools)[:2] == [
            "`await my_tools.add(a=<integer>, b=<optional integer>)` Add two numbers.",
            "`await my_tools.read_env(name=<string>)`",
        ]
        assert await call("add", a=2, b=3) == 5
        assert await call("read-env", name="OWN") == {"value": "its own", "cwd": str(tmp_path.resolve())}
        assert (await call("read-env", name="SHARED"))["value"] == "from the host"
        with pytest.raises(McpError, match="no such record"):
            await call("refuse")
        with pytest.raises(OutcomeUnknown, match="no result in 2 s"):
            await call("hang")
        with pytest.raises(OutcomeUnknown, match="lost its server"):
            await call("crash")
        assert await call("add", a=2) == 3
        assert len(monitors()) == 1
    assert not monitors()


async def test_http_and_sse_servers_get_their_headers_and_errors_hold_no_secret():
    with subprocess.Popen([sys.executable, SERVER, "http"], stdout=subprocess.PIPE, text=True) as process:
        try:
            root = f"http://127.0.0.1:{int(process.stdout.readline())}"
            servers = {
                "new": {"url": f"{root}/mcp", "headers": {"X-Team": "red"}},
                "old": {"url": f"{root}/sse", "headers": {"X-Team": "blue"}, "type": "sse"},
            }
            async with open_toolbox(servers, ENVIRONMENT, None) as toolbox:
                assert [await toolbox.call(name, "header", {"name": "x-team"}) for name in servers] == ["red", "blue"]
            for kind in ("http", "sse"):
                with pytest.raises(McpError, match="'lost' did not start") as raised:
                    await start({"lost": {"url": f"{root}/nowhere?token=planted-secret", "type": kind}})
                assert "planted-secret" not in str(raised.value)
        finally:
            process.kill()


async def test_a_server_that_ends_or_stays_silent_is_named_and_none_is_left():
    silent = {"command": "sh", "args": ["-c", "cat >/dev/null"]}
    with pytest.raises(McpError, match=r"'quiet' did not start: it did not answer in 0.3 s"):
        await start({"quiet": {**silent, "start_seconds": 0.3}})
    with pytest.raises(McpError, match="'brief' did not start"):
        await start({"quiet": silent, "brief": {"command": "false"}})
    assert not monitors()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({}, "either command or url"),
        ({"command": "sh", "url": "http://127.0.0.1"}, "either command or url"),
        ({"command": "sh", "arg": []}, "unknown field `arg`"),
        ({"command": "sh", "args": "-c true"}, r"\$.args"),
        ({"command": "sh", "env": {"A=B": "c"}}, "environment variable"),
        ({"command": "sh -c true"}, "no program"),
        ({"url": "localhost:1"}, "must start with http"),
        ({"url": "http://127.0.0.1", "headers": {"A": "b\nC: d"}}, "one line"),
    ],
)
async def test_a_bad_server_is_refused_by_name(spec, words):
    with pytest.raises(BadSettings, match=f"'odd'.*{words}"):
        await start({"odd": spec})


def test_the_prompt_uses_the_names_that_kernels_give():
    tools = [ExternalTool(server, name, "", {}) for server, name in [("a-b", "x-y"), ("a-b", "x_y"), ("a_b", "list")]]
    assert prompt_lines(tools) == ["`await a_b.x_y()`", "`await a_b.x_y_()`", "`await a_b_.list_()`"]


def test_only_what_looks_secret_in_a_servers_settings_is_masked():
    local = {
        "args": ["--api-key", "in-args", "--token=joined", "--root", "/srv", "postgresql://postgres:in-url@db/x"],
        "env": {"GITHUB_TOKEN": "token", "STRIPE_KEY": "key", "GIT_AUTHOR_NAME": "name", "LOG_LEVEL": "debug"},
    }
    remote = {"url": "https://host/mcp?key=query", "headers": {"Authorization": "Bearer header", "Accept": "json"}}
    config = Config(mcp_servers={"local": local, "remote": remote, "invalid": {"env": 3, "url": "http://["}})
    assert secrets_of(config) == {"in-args", "joined", "in-url", "token", "key", "query", "Bearer header", "header"}
