"""Two network namespaces, joined by one link, that act as the hosts `nodea` and `nodeb`. Needs root."""

import contextlib
import os
import shlex
import subprocess

import psutil

from tests.cli.running import wait_until

HOSTS = {"nodea": "10.213.0.1", "nodeb": "10.213.0.2"}

# As with the real one, the remote command gets a bare environment, and is no descendant of its caller.
SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
[ -x {folder}/"$host" ] || {{ echo "ssh: Could not resolve hostname $host" >&2; sleep 1; exit 255; }}
cd /
env -i PATH=/usr/sbin:/usr/bin:/bin HOME={folder} SYNCNORM_TEST_MARK="$SYNCNORM_TEST_MARK" \\
    setsid --fork {folder}/"$host" sh -c "$*" | cat
"""
ENTER = """#!/bin/sh
exec ip netns exec {namespace} unshare --uts sh -ec \\
    'mount --bind {folder}/hosts /etc/hosts; hostname {host}; exec "$@"' sh "$@"
"""


def ip(line):
    return subprocess.run(["ip", *shlex.split(line)], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts(folder):
    """Fills `folder` with `ssh`, and with `nodea` and `nodeb`, which run a command on that host."""
    namespaces = {host: f"syncnorm-{os.getpid()}-{host}" for host in HOSTS}
    (folder / "hosts").write_text(
        "".join(
            f"{at} {host}\n::ffff:{at} {host}\n" for host, at in {"localhost": "127.0.0.1", **HOSTS}.items()
        )
    )
    scripts = {host: ENTER.format(namespace=namespaces[host], folder=folder, host=host) for host in HOSTS}
    for name, text in (scripts | {"ssh": SSH.format(folder=folder)}).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    with contextlib.ExitStack() as undo:
        for namespace in namespaces.values():
            ip(f"netns add {namespace}")
            undo.callback(_remove, namespace)
        ip("link add eth0 netns {nodea} type veth peer name eth0 netns {nodeb}".format(**namespaces))
        for host, namespace in namespaces.items():
            for line in (f"address add {HOSTS[host]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {namespace} {line}")
        for namespace in namespaces.values():
            _wait_for_carrier(namespace)
        yield folder


def _wait_for_carrier(namespace):
    wait_until(lambda: "state UP" in ip(f"-n {namespace} link show eth0"), lambda: "the link is down")


def _remove(namespace):
    for pid in ip(f"netns pids {namespace}").split():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()
    ip(f"netns delete {namespace}")
