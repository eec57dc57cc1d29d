"""Where people and programs usually keep credentials, and the sockets that act with the user's rights."""

import contextlib
import glob
import os
import pwd
import re
from collections.abc import Mapping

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
    GOOGLE_APPLICATION_CREDENTIALS KUBECONFIG GNUPGHOME NETRC DOCKER_CONFIG GH_CONFIG_DIR CLOUDSDK_CONFIG
    AZURE_CONFIG_DIR HF_TOKEN_PATH PASSWORD_STORE_DIR
""".split()  # noqa: SIM905
# Folders in the home directory that a variable moves elsewhere.
MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "CARGO_HOME": ".cargo",
    "HF_HOME": ".cache/huggingface",
    "CLAUDE_CONFIG_DIR": ".claude",
    "CODEX_HOME": ".codex",
}
_NPM_TOKEN = re.compile(r"^[^#;\n]*(_auth\w*|_password)\s*=\s*(?![\s\"']*\$\{)", re.MULTILINE)
_NPM_REGISTRY = re.compile(r"^((?:@[\w.-]+:)?registry)\s*=\s*(https?://[^\s@\0]+)\s*$", re.MULTILINE)
# A container is often given its host's, and those are not listed in /proc.
_USUAL_SOCKETS = ("/run/docker.sock", "/run/containerd/containerd.sock", "/run/podman/podman.sock")
_NAME_SERVICES = ("/run/nscd/", "/var/run/nscd/", "/var/lib/sss/", "/run/systemd/userdb/")
_RESOLVER = "/run/systemd/resolve/"


def homes(environ: Mapping[str, str]) -> set[str]:
    found = {environ.get("HOME", "")}
    with contextlib.suppress(KeyError):
        found.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return {home for home in found if os.path.isabs(home)}


def credential_stores(environ: Mapping[str, str]) -> list[str]:
    """Whether they exist or not."""
    names = [*IN_HOME, *(f".config/{name}" for name in IN_CONFIG)]
    found = [*IN_SYSTEM, *(f"{home}/{name}" for home in homes(environ) for name in names)]
    found += (path for variable in NAMED_BY for path in environ.get(variable, "").split(os.pathsep))
    for variable, usual in MOVED_BY.items():
        if moved := environ.get(variable):
            found += (moved + name.removeprefix(usual) for name in names if name.startswith(f"{usual}/"))
    found += _npm_settings_with_a_token(environ)
    for home in homes(environ):  # Keys are often links into a folder of dotfiles.
        found += (link for link in glob.glob(f"{glob.escape(home)}/.ssh/*") if os.path.islink(link))
    return list(filter(os.path.isabs, found))


def npm_registries(environ: Mapping[str, str]) -> dict[str, str]:
    """Those of settings that are hidden, as variables. Or npm would seek private names in the public registry."""
    texts = _npm_settings_with_a_token(environ).values()
    return {f"npm_config_{name}": url for text in texts for name, url in _NPM_REGISTRY.findall(text)}


def _npm_settings_with_a_token(environ: Mapping[str, str]) -> dict[str, str]:
    named = [value for name, value in environ.items() if name.upper() == "NPM_CONFIG_USERCONFIG"]
    texts = {}
    for path in filter(os.path.isfile, (*named, *(f"{home}/.npmrc" for home in homes(environ)))):
        with contextlib.suppress(OSError), open(path, errors="replace") as settings:
            texts[path] = settings.read(2**20)
    return {path: text for path, text in texts.items() if _NPM_TOKEN.search(text)}


def sockets(environ: Mapping[str, str], *, network: bool) -> set[str]:
    """Those that are open now, but not the ones through which programs look up users and hosts."""
    found = {*_USUAL_SOCKETS, environ.get("SSH_AUTH_SOCK", "")}
    with contextlib.suppress(OSError), open("/proc/net/unix", "rb") as table:
        found.update(os.fsdecode(row.rstrip(b"\n").split(None, 7)[-1]) for row in table)
    spared = (*_NAME_SERVICES, _RESOLVER) if network else _NAME_SERVICES
    return {path for path in found if path.startswith("/") and not path.startswith(spared)}
