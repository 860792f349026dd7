"""Reads host lists in MPICH's and Open MPI's spellings, and places ranks on them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from syncnorm.cli import LaunchError

# Names reach ssh and a remote shell by way of mpiexec, so nothing else may pass.
_NAME, _COUNT = r"(\w[\w.-]{0,252})", r"([1-9]\d{0,4})"
_ENTRY = re.compile(rf"(?ai){_NAME}(?:(?::| (?:slots|cpu|count)=){_COUNT})?(?: max[_-]slots={_COUNT})?")


class Host(NamedTuple):
    name: str
    slots: int | None = None  # ranks to start here
    limit: int | None = None  # ranks never to exceed, even when oversubscribed


def parse_list(text: str) -> list[Host]:
    """Hosts from `a:2,b:2`."""
    return _gather("--hosts", "entry", re.split(r"[,\n]", text))


def read_file(path: Path) -> list[Host]:
    try:
        # Only comments can hold anything but ASCII, so their encoding does not matter.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return _gather(str(path), "line", (line.partition("#")[0] for line in file))
    except OSError as error:
        raise LaunchError(f"cannot read the host file {path}: {error.strerror}") from None


def _gather(source: str, unit: str, entries: Iterable[str]) -> list[Host]:
    hosts: dict[str, Host] = {}
    for number, text in enumerate(entries, 1):
        if not (entry := re.sub(r" ?([:=]) ?", r"\1", " ".join(text.split()))):
            continue
        if not (match := _ENTRY.fullmatch(entry)):
            fix = "Save the file as UTF-8" if "\0" in entry else "Users, ports and IPv6 go in ~/.ssh/config"
            forms = "NAME, NAME:4 or NAME slots=4 max_slots=8"
            raise LaunchError(f"{source}, {unit} {number}: {entry[:80]!r} is not one host, as {forms}. {fix}")
        host = Host(match[1], *(int(count) if count else None for count in match.groups()[1:]))
        if host.slots and host.limit and host.slots > host.limit:
            raise LaunchError(f"{source}, {unit} {number}: {host.name} has more slots than max_slots")
        if earlier := hosts.get(host.name.lower()):  # schedulers list a host once for each slot
            limit = earlier.limit + host.limit if earlier.limit and host.limit else None
            host = Host(earlier.name, (earlier.slots or 1) + (host.slots or 1), limit)
        hosts[host.name.lower()] = host
    if not hosts:
        raise LaunchError(f"{source} names no host")
    return list(hosts.values())


def place(hosts: list[Host], ranks: int | None, default_slots: int) -> dict[str, int]:
    """How many ranks each host gets, in rank order.

    Without `ranks` every slot is filled. With it, stated slots fill in order, hosts that state none
    share evenly, and ranks beyond the slots go round again.
    """
    if ranks is None:
        return {host.name: host.slots or min(default_slots, host.limit or default_slots) for host in hosts}
    counts, left = {}, ranks
    for host in hosts:
        counts[host.name] = min(left, host.slots or 0)
        left -= counts[host.name]
    for candidates in ([host for host in hosts if host.slots is None], hosts):
        while left and (candidates := [h for h in candidates if h.limit is None or counts[h.name] < h.limit]):
            for host in candidates[:left]:
                counts[host.name] += 1
                left -= 1
    if left:
        raise LaunchError(f"the hosts' max_slots allow {ranks - left} ranks, not {ranks}")
    return {name: count for name, count in counts.items() if count}
