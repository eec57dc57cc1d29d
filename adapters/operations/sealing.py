"""Signing a store's heads with an SSH key, and checking a store against them. OpenSSH does the signing, as for git."""

import os
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from pathlib import Path

from rlmlog.adapters.config.text_files import read_text
from rlmlog.adapters.exporters.output_file import write_whole
from rlmlog.core.errors import InvalidInput, RlmlogError, SealBroken
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit.seals import Seal, Verdict, heads, verdicts
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.stores.disk import check_path
from rlmlog.stores.threads import in_thread

PathLike = str | os.PathLike[str]
_NAMESPACE = "rlmlog"
_LARGEST_KEY_FILE, _LARGEST_SEAL = 2**20, 2**30


async def seal(store: Store, *, key: PathLike, output: PathLike) -> Seal:
    """Verify every session, and write their heads to `output`, with the signature beside it as `output.sig`.

    `key` is a private key, or a public one whose private half is in ssh-agent.
    """
    key_file, file = _existing(key, "the key"), _path(output, "the seal")
    if any(os.path.realpath(name) == os.path.realpath(key_file) for name in (file, f"{file}.sig")):
        raise InvalidInput(f"{key_file} is the key: name another file for the seal")
    made = await heads(store, SYSTEM_CLOCK.now())
    if not (made.sessions or made.left_out):
        raise InvalidInput("this store has no sessions to seal: check --store")
    signed = await _ssh_keygen(content := made.encode(), "sign", "-f", key_file)
    if signed.returncode:
        raise InvalidInput(f"ssh-keygen cannot sign with {key_file} ({_complaint(signed)}): give a private SSH key")
    await in_thread(lambda: write_whole(Path(file), [content]))
    await in_thread(lambda: write_whole(Path(f"{file}.sig"), [signed.stdout]))
    return made


async def verify_all(
    store: Store, *, seal: PathLike | None = None, signer: PathLike | None = None
) -> AsyncGenerator[Verdict, None]:
    """Verify each session as the caller iterates; with `seal`, also that it has only grown since.

    `signer` is the public key that must have signed the seal. Raises `SealBroken` if it has not.
    """
    if (seal is None) != (signer is None):
        raise InvalidInput("a seal proves nothing without its signer's public key: give both")
    sealed = None if seal is None or signer is None else await _read_seal(seal, signer)
    async for verdict in verdicts(store, sealed):
        yield verdict


async def _read_seal(seal: PathLike, signer: PathLike) -> Seal:
    file, key_file = _existing(seal, "the seal"), _existing(signer, "the signer's key")
    signature = _existing(f"{file}.sig", "the seal's signature")
    lines = read_text(key_file, "the signer's key", _LARGEST_KEY_FILE).splitlines()
    keys = [line.split()[:2] for line in lines if line.lstrip().startswith(("ssh-", "ecdsa-", "sk-"))]
    if not keys:
        raise InvalidInput(f"{key_file} holds no public SSH key: give the signer's .pub file")
    if os.path.getsize(file) > _LARGEST_SEAL:
        raise InvalidInput(f"{file} is over {_LARGEST_SEAL >> 30} GiB, so it is not a seal")
    content = await in_thread(Path(file).read_bytes)
    with tempfile.NamedTemporaryFile("w") as allowed:
        allowed.writelines(f"signer {' '.join(key)}\n" for key in keys)
        allowed.flush()
        checked = await _ssh_keygen(content, "verify", "-f", allowed.name, "-I", "signer", "-s", signature)
    if checked.returncode:
        raise SealBroken(
            f"{file} was not signed by {key_file}, or has changed since, if only in its line ends "
            f"(ssh-keygen: {_complaint(checked)})"
        )
    return Seal.decode(content)


async def _ssh_keygen(content: bytes, action: str, *options: str) -> subprocess.CompletedProcess[bytes]:
    command = ["ssh-keygen", "-Y", action, "-n", _NAMESPACE, *options]
    try:
        return await in_thread(lambda: subprocess.run(command, input=content, capture_output=True))
    except FileNotFoundError:
        raise RlmlogError("seals need ssh-keygen, from OpenSSH 8.1 or later: install it") from None


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]


def _path(given: PathLike, what: str) -> str:
    return os.path.abspath(os.path.expanduser(check_path(given, what)))


def _existing(given: PathLike, what: str) -> str:
    if not os.path.isfile(path := _path(given, what)):
        raise InvalidInput(f"{what}, {path}, is not a file: check its path")
    return path
