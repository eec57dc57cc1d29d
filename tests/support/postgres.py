"""A throw-away PostgreSQL server on loopback. A test module takes the fixtures at the end by assignment."""

import atexit
import contextlib
import functools
import glob
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

with contextlib.suppress(ImportError):  # A module with other tests too also runs without the postgres extra.
    import psycopg

PASSWORD = "made-up-password-7391"
_USUAL_PLACES = ("/usr/lib/postgresql/*/bin", "/opt/homebrew/opt/postgresql*/bin", "/usr/local/opt/postgresql*/bin")


def find_program(name, package, places=()):
    directories = [found for place in places for found in sorted(glob.glob(place), reverse=True)]
    if program := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *directories])):
        return Path(program).resolve()
    reason = f"{package} is not installed ({name} was not found), so the tests that need it cannot run"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Daemon:
    """A server process with a directory of its own. PostgreSQL and PgBouncer refuse to run as root."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="rlmlog-postgres-"))
        self.port, self.process, self.identity = free_port(), None, {}
        if os.geteuid() == 0:
            names = {user.pw_name: user for user in pwd.getpwall()}
            user = names.get("postgres") or pwd.getpwnam("nobody")
            self.identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            os.chown(self.directory, user.pw_uid, user.pw_gid)

    def url(self, schema=None, user="rlmlog", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/postgres" + (f"?schema={schema}" * bool(schema))

    def write(self, name, text):
        (path := self.directory / name).write_text(text)
        path.chmod(0o644)
        return path

    def launch(self, *command):
        with open(self.directory / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.directory, stdout=log, stderr=log, start_new_session=True, **self.identity
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            time.sleep(0.05)
        raise RuntimeError((self.directory / "log").read_text())

    def sql(self, statement, *arguments):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement, arguments or None)
            return cursor.fetchall() if cursor.description is not None else None

    def stop(self, how=signal.SIGQUIT):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)


class Server(Daemon):
    def __init__(self):
        self.programs = find_program("initdb", "PostgreSQL", _USUAL_PLACES).parent
        super().__init__()
        self.data = self.directory / "data"
        options = ["-U", "rlmlog", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [self.programs / "initdb", *options, f"--pwfile={self.write('password', PASSWORD)}", self.data]
        subprocess.run(command, check=True, capture_output=True, cwd=self.directory, **self.identity)
        self.start()

    def start(self):
        settings = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "max_connections=200"]
        self.launch(self.programs / "postgres", "-D", self.data, *settings)

    def crash_and_restart(self):
        """An immediate shutdown, which loses whatever had not reached the write-ahead log."""
        self.stop()
        self.start()


class Pooler(Daemon):
    """PgBouncer in transaction mode, in front of a server."""

    def __init__(self, server):
        program = find_program("pgbouncer", "PgBouncer", ["/usr/sbin"])
        super().__init__()
        users = self.write("users", f'"rlmlog" "{PASSWORD}"\n')
        settings = (
            f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {users}\n"
            "pool_mode = transaction\nserver_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )
        self.launch(program, self.write("pgbouncer.ini", settings))


def new_schema():
    return f"test_{secrets.token_hex(6)}"


@functools.cache
def shared_server():
    started = Server()
    atexit.register(started.close)
    return started


@pytest.fixture
def server():
    """One for each test process, whose tests run one at a time, so a test may restart it."""
    return shared_server()


@pytest.fixture
def url(server):
    return server.url(new_schema())


@pytest.fixture
def pooler(server):
    with contextlib.closing(Pooler(server)) as started:
        yield started
