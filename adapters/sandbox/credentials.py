"""Where people and programs usually keep credentials, and the sockets that act with the user's rights."""

import contextlib
import os
import pwd
from collections.abc import Iterator, Mapping

# docs/sandbox.md lists the same.
IN_HOME = """
    .ssh .gnupg .aws .azure .kube .docker .oci .pgpass .pg_service.conf .postgresql .my.cnf .mylogin.cnf .netrc
    .git-credentials .pypirc .s3cfg .boto .vault-token .password-store .terraform.d/credentials.tfrc.json
    .cargo/credentials .cargo/credentials.toml .gem/credentials .huggingface .cache/huggingface/token
    .cache/huggingface/stored_tokens .kaggle .databrickscfg .claude/.credentials.json .codex/auth.json
    .gemini/oauth_creds.json .local/share/keyrings .local/share/opencode/auth.json .mozilla .bash_history .zsh_history
    Library/Keychains Library/Cookies
""".split()  # noqa: SIM905
IN_CONFIG = "gcloud gh glab-cli hub git/credentials github-copilot op rclone sops google-chrome chromium".split()  # noqa: SIM905
IN_SYSTEM = "/etc/shadow /etc/gshadow /etc/ssl/private /run/secrets /run/credentials /run/user".split()  # noqa: SIM905
NAMED_BY = """
    PGPASSFILE PGSERVICEFILE PGSSLKEY AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE
    GOOGLE_APPLICATION_CREDENTIALS KUBECONFIG GNUPGHOME NETRC DOCKER_CONFIG
""".split()  # noqa: SIM905
# A container is often given its host's, and those are not listed in /proc.
_USUAL_SOCKETS = ("/run/docker.sock", "/run/containerd/containerd.sock", "/run/podman/podman.sock")
_NAME_SERVICES = ("/run/nscd/", "/var/run/nscd/", "/var/lib/sss/", "/run/systemd/userdb/")
_RESOLVER = "/run/systemd/resolve/"


def homes(environ: Mapping[str, str]) -> set[str]:
    found = {environ.get("HOME", "")}
    with contextlib.suppress(KeyError):
        found.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return {home for home in found if os.path.isabs(home)}


def credential_stores(environ: Mapping[str, str]) -> Iterator[str]:
    """Whether they exist or not."""
    yield from IN_SYSTEM
    yield from (path for name in NAMED_BY for path in environ.get(name, "").split(os.pathsep) if os.path.isabs(path))
    for home in homes(environ):
        yield from (f"{home}/{name}" for name in IN_HOME)
        for config in {f"{home}/.config", environ.get("XDG_CONFIG_HOME") or f"{home}/.config"}:
            yield from (f"{config}/{name}" for name in IN_CONFIG)
        # It also names the registry, so it is hidden only if it holds a token.
        if os.path.isfile(npm := f"{home}/.npmrc"):
            with contextlib.suppress(OSError), open(npm, "rb") as settings:
                if any(b"_auth" in line or b"_password" in line for line in settings):
                    yield npm


def sockets(environ: Mapping[str, str], *, network: bool) -> set[str]:
    """Those that are open now, but not the ones through which programs look up users and hosts."""
    found = {*_USUAL_SOCKETS, environ.get("SSH_AUTH_SOCK", "")}
    with contextlib.suppress(OSError), open("/proc/net/unix", "rb") as table:
        found.update(os.fsdecode(row.rstrip(b"\n").split(None, 7)[-1]) for row in table)
    spared = (*_NAME_SERVICES, _RESOLVER) if network else _NAME_SERVICES
    return {path for path in found if path.startswith("/") and not path.startswith(spared)}
