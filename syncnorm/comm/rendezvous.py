"""Opens torch.distributed's store under an MPI launcher, on a free port of one address."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from syncnorm.comm.errors import JobError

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
        raise JobError(
            "Rank 0's machine has no IPv4 address that the others could reach. Call "
            "torch.distributed.init_process_group yourself, before syncnorm.init()."
        )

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


def open_store(comm: Any, local_rank: int, timeout: timedelta) -> dist.Store:
    """Collective over `comm`."""
    nodes = [node for node in comm.allgather(interfaces() if local_rank == 0 else None) if node is not None]
    host, port, descriptor = "", 0, None
    if comm.rank == 0:
        host = choose_address(nodes, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        # Left to itself, TCPStore listens on every address.
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    host, port = comm.bcast((host, port))
    if len(nodes) == 1:
        stay_on_loopback()
    elif "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(host)
    return dist.TCPStore(
        host, port, comm.size, comm.rank == 0, timeout, wait_for_workers=False, master_listen_fd=descriptor
    )
