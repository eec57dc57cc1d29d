"""The server over HTTP: whom it answers, and that it changes nothing."""

import re
import socket
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from rlmlog import blocking
from support import commands, pages, postgres
from support.audited import review
from support.pages import api, run, serving

site, server, url = pages.site, postgres.server, postgres.url


def get(address, path="", method="GET", **headers):
    parts = urlsplit(address)
    connection = HTTPConnection(parts.hostname, parts.port)
    connection.request(method, path if path.startswith("/") else parts.path + path, headers=headers)
    with connection.getresponse() as reply:
        return reply.status, reply.headers, reply.read().decode()


def test_it_needs_the_secret_and_a_loopback_host_and_only_reads(site):
    address = site.address
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", address)
    for path in ("/", "/api/sessions", f"/{'a' * 32}/api/sessions", urlsplit(address).path[:-2], "/%ff%00"):
        assert get(address, path)[0] == 403
    for host in ("site.example", "127.0.0.1.site.example", "localhost@site.example", ""):
        assert get(address, "api/sessions", Host=host)[0] == 403
    status, headers, _ = get(address, "api/sessions", Host="localhost:9000")
    assert (status, headers["Cache-Control"], headers["Referrer-Policy"]) == (200, "no-store", "no-referrer")
    assert [get(address, "api/sessions", method)[0] for method in ("POST", "PUT", "DELETE")] == [405] * 3


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("sessions?sort=luck", 400, "sort"),
        ("sessions?since=yesterday", 400, "must be a date"),
        ("sessions?offset=-1", 400, "offset"),
        ("spend?by=colour", 400, "by must be"),
        ("spend?tz=Mars", 400, "no time zone"),
        ("search?q=", 400, "give a text"),
        ("session/absent/heading", 404, "no session absent"),
        ("session/..%20/heading", 400, "not a session id"),
        ("session/review/tree?seq=999", 400, "no event 999"),
        ("session/review/entries?seq=1&agent=nobody", 400, "no agent"),
        ("session/review/entries?seq=0", 400, "no event 0"),
        ("session/review/lanes?from=nan&to=inf", 400, "not valid"),
        ("session/review/request?seq=2", 400, "not a model call"),
    ],
)
def test_a_bad_question_gets_a_clear_answer(site, path, status, words):
    found, _, body = get(site.address, f"api/{path}")
    assert (found, words in body) == (status, True), body


def test_it_leaves_the_store_as_it_was_and_opens_the_browser_without_the_secret(tmp_path):
    run(review(store := tmp_path / "store"))
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    (opener := tmp_path / "xdg-open").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/new && mv {tmp_path}/new {tmp_path}/opened'
    )
    opener.chmod(0o755)
    with serving(store, env={"PATH": f"{tmp_path}:/usr/bin:/bin", "DISPLAY": ":9"}) as address:
        for path in ("spend", "sessions", "session/review/heading", "session/review/findings"):
            assert api(address, path)
        while not (tmp_path / "opened").exists():
            time.sleep(0.01)
        ticket = (tmp_path / "opened").read_text().strip()
        assert [get(ticket)[1]["Location"], get(ticket)[0]] == [urlsplit(address).path, 403]
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")}


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = commands.rlmlog("serve", "--store", tmp_path, "--port", taken.getsockname()[1], status=2)
    assert "Give another --port" in done.stderr


def test_on_postgres_an_erasure_holds_for_the_very_next_answer_and_no_password_is_shown(url):
    run(review(url))
    questions = [("sessions", {}), ("search", {"q": "Review the"}), ("session/review/heading", {})]
    questions += [("session/review/entries", {"seq": 1, "after": 50}), ("session/review/findings", {})]
    with serving(url, "--no-open") as address, blocking.open_store(url) as store:
        assert all(re.search("service|warm up", str(api(address, path, **values))) for path, values in questions)
        shown = api(address, "status")["store"]
        for text in ("service", "warm up"):
            blocking.redact(store, "review", text=text)
        assert not any(re.search("service|warm up", str(api(address, path, **values))) for path, values in questions)
    assert postgres.PASSWORD not in shown
    commands.rlmlog("verify", "review", "--store", shown, env={"PGPASSWORD": postgres.PASSWORD})
