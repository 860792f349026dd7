"""Which address and interfaces a job listens on. Imports neither torch nor MPI."""

import functools
import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence

import psutil

LOOPBACK = "127.0.0.1"


def interfaces() -> dict[str, str]:
    """This machine's IPv4 addresses that are up, as "address/netmask", with the names of their interfaces."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        f"{entry.address}/{entry.netmask}": name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in up
    }


def choose_address(nodes: Sequence[Mapping[str, str]], preferred: Sequence[str] = ()) -> str:
    """An address of the first node that the others can reach, given each node's `interfaces()`.

    Host names are no guide, since they often resolve to loopback. Nor is an address that several nodes
    have, such as Docker's bridge. The `preferred` interfaces come first, then networks that all nodes share.
    """
    if len(nodes) == 1:
        return LOOPBACK
    first = {ipaddress.IPv4Interface(address): name for address, name in nodes[0].items()}
    others = {ipaddress.IPv4Interface(address).ip for node in nodes[1:] for address in node}
    merits = {
        str(address.ip): (
            name in preferred,
            not address.is_link_local,
            sum(ip in address.network for ip in others),
        )
        for address, name in first.items()
        if not address.is_loopback and address.ip not in others
    }
    return max(merits, key=merits.__getitem__, default=socket.gethostname())


def interface_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # looks up the route and sends nothing
        source = probe.getsockname()[0]
    return next(name for address, name in interfaces().items() if address.startswith(f"{source}/"))


def steer(host: str, *libraries: str) -> None:
    """Has "GLOO" or "NCCL" use the interface that leads to `host`, unless the user has chosen one."""
    for library in libraries:
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_towards(host))


@functools.cache
def reserved_port() -> socket.socket:
    """Holds a free port without listening. The kernel gives it to nobody else, but a TCPStore may bind it."""
    holder = socket.socket()
    holder.bind((LOOPBACK, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
