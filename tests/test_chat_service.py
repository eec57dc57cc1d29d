"""examples/chat_service.py, in two worker processes on one store."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

from rlmlog import Usage, blocking
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from support.commands import clean_environment
from support.postgres import server, url  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return f"sqlite:{tmp_path}/chats.db" if request.param == "sqlite" else request.getfixturevalue("url")


@pytest.fixture
def workers(location):
    def script(seen):
        return Answer(f"reply to {len(seen.messages)} messages", usage=Usage(1000, 0), delay=0.02)

    with ExitStack() as stack:
        model, clients = stack.enter_context(ScriptedModel(script)), []
        settings = {
            "STORE": location,
            "BUDGET_USD": "0.018",
            "OPENAI_BASE_URL": model.base_url,
            "OPENAI_API_KEY": "none",
        }
        for _ in range(2):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, "-m", "uvicorn", "examples.chat_service:app", "--fd", str(listener.fileno())]
            worker = subprocess.Popen(
                command, cwd=Path(__file__).parents[1], env=clean_environment() | settings, pass_fds=[listener.fileno()]
            )
            stack.callback(stack.enter_context(worker).terminate)
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            clients.append(
                stack.enter_context(
                    httpx2.Client(base_url=address, headers={"X-User": "u1"}, timeout=60, trust_env=False)
                )
            )
        yield clients


def test_two_workers_share_each_users_chats_spend_budget_and_deletion(workers, location):
    one, other = workers
    chat = "/chats/" + one.post("/chats").json()["chat"]
    with ThreadPoolExecutor(8) as threads:
        said = threads.map(lambda n: workers[n % 2].post(chat, json={"text": f"private question {n}"}), range(8))
        assert sorted(int(reply.json()["reply"].split()[2]) for reply in said) == list(range(1, 17, 2))
    assert [message["role"] for message in other.get(chat).json()] == ["user", "assistant"] * 8
    assert [row["title"][:16] for row in other.get("/chats").json()] == ["private question"]

    stranger = {"X-User": "u2"}
    assert (one.get("/chats", headers=stranger).json(), one.get(chat, headers=stranger).status_code) == ([], 404)
    assert one.delete(chat, headers=stranger).status_code == one.get("/chats/absent").status_code == 404

    assert other.delete(chat).status_code == 200
    assert (one.get(chat).status_code, one.get("/chats").json()) == (404, [])
    assert (one.get("/spend").json()["cost_usd"], one.get("/spend").json()["complete"]) == ("0.016", True)
    second = "/chats/" + one.post("/chats").json()["chat"]
    assert [worker.post(second, json={"text": "more"}).status_code for worker in workers] == [200, 402]
    with blocking.open_store(location) as store:
        left = [one.session for one in blocking.sessions(store)]
        assert len(left) == 2 and "private" not in repr([list(blocking.events(store, name)) for name in left])
