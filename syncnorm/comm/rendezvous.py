"""Opens a store for ranks that MPI started, on a free port of one address."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch.distributed as dist

from syncnorm.comm import watchdog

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
    first, *others = ([ipaddress.IPv4Interface(address) for address in node] for node in nodes)
    taken = {address.ip for node in others for address in node}
    names = dict(zip(first, nodes[0].values(), strict=True))
    usable = [address for address in first if not address.is_loopback and address.ip not in taken]
    if not usable:
        return socket.gethostname()

    def merit(address: ipaddress.IPv4Interface) -> tuple[bool, bool, int]:
        neighbours = sum(any(other.ip in address.network for other in node) for node in others)
        return names[address] in preferred, not address.is_link_local, neighbours

    return str(max(usable, key=merit).ip)


def stay_on_loopback() -> None:
    """Gloo and NCCL otherwise listen on the machine's public address."""
    name = _interface_towards(LOOPBACK)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _interface_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # looks up the route and sends nothing
        source = probe.getsockname()[0]
    return next(name for address, name in interfaces().items() if address.startswith(f"{source}/"))


class Rendezvous:
    """A store that the first rank of `comm` serves. Making it is collective, and connecting is not."""

    def __init__(self, comm: Any, local_rank: int) -> None:
        nodes = [node for node in comm.allgather(None if local_rank else interfaces()) if node is not None]
        host, port = "", 0
        if comm.rank == 0:
            host = choose_address(nodes, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
            # Left to itself, TCPStore listens on every address.
            listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
            port = listener.getsockname()[1]
            self._server = dist.TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        self._host, self._port = comm.bcast((host, port))

    def connect(self) -> dist.Store:
        return dist.TCPStore(self._host, self._port, timeout=watchdog.patience())

    def steer_gloo(self) -> None:
        """Gloo otherwise offers its peers whatever the host name resolves to."""
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(self._host)
