"""Confinement on macOS, by a Seatbelt profile that `sandbox-exec` applies to the fork server. It has not been tried.

The operations and services are those that Codex's and Chromium's profiles allow. Of the rules that match, the last
one decides.
"""

from rlmlog.adapters.sandbox.policy import Policy, parents

_SERVICES = "system.opendirectoryd.libinfo system.opendirectoryd.membership bsd.dirhelper PowerManagement.control"
_NETWORK_SERVICES = (
    "SecurityServer networkd ocspd trustd.agent SystemConfiguration.DNSConfiguration SystemConfiguration.configd"
)
_ALWAYS = r"""
(version 1)
(deny default)
(allow file-read* process-fork process-exec pseudo-tty ipc-posix-sem ipc-posix-shm system-socket user-preference-read)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(deny file-read-data (regex #"^/dev/(r?disk|ttys)"))
(allow file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-read* file-write* file-ioctl
    (literal "/dev/ptmx") (require-all (regex #"^/dev/ttys") (extension "com.apple.sandbox.pty")))
"""
_NETWORK = """
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (remote unix-socket (path-literal "/private/var/run/mDNSResponder")))
"""


def command(policy: Policy) -> list[str]:
    """What goes before the fork server's own command. Paths are parameters, so that none is read as part of a rule."""
    parameters: dict[str, str] = {}

    def quoted(path: str) -> str:
        name = parameters.setdefault(path, f"PATH_{len(parameters)}")
        return f'(param "{name}")'

    services = f"{_SERVICES} {_NETWORK_SERVICES}" if policy.network else _SERVICES
    rules = [_ALWAYS, *(f'(allow mach-lookup (global-name "com.apple.{name}"))' for name in services.split())]
    if policy.network:
        rules.append(_NETWORK)
    if policy.port:
        rules.append(f'(deny network-outbound (remote tcp "*:{policy.port}"))')
    for path, access in policy.in_order():
        tree = f"(subpath {quoted(path)})"
        reading, writing = "deny" if access == "hide" else "allow", "allow" if access == "write" else "deny"
        rules += [
            f"({reading} file-read-data file-read-xattr {tree})",
            f"({writing} file-write* {tree})",
            f"({writing} network-bind network-inbound (local unix-socket {tree}))",
            f"({writing} network-outbound (remote unix-socket {tree}))",
        ]
    for path in policy.sockets:
        rules.append(f"(deny network-outbound (remote unix-socket (path-literal {quoted(path)})))")
    # A rule does not follow a rename.
    for step in sorted({step for path in policy.protected() for step in parents(path)}):
        rules.append(f"(deny file-write-unlink (literal {quoted(step)}))")
    definitions = [f"-D{name}={path}" for path, name in parameters.items()]
    return ["/usr/bin/sandbox-exec", "-p", "\n".join(rules), *definitions, "--"]
