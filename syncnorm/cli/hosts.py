"""Reads host lists in MPICH's and Open MPI's spellings, and places ranks on them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from syncnorm.cli import LaunchError

# Names reach ssh and a remote shell by way of mpiexec, so nothing else may pass.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_COUNT = re.compile(r"[1-9][0-9]{0,4}")
_SETTINGS = {"slots": "slots", "cpu": "slots", "count": "slots", "max_slots": "limit", "max-slots": "limit"}
_MAX_FILE_BYTES = 2**22
_FORMS = "write one host as NAME, NAME:4 or NAME slots=4"


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None  # ranks to start here
    limit: int | None = None  # ranks never to exceed, even when oversubscribed


def parse_list(text: str) -> list[Host]:
    """Hosts from `a:2,b:2`."""
    return _gather("--hosts", (("--hosts", entry) for entry in re.split(r"[,\n]", text)))


def read_file(path: Path) -> list[Host]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise LaunchError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a host file")
    except OSError as error:
        raise LaunchError(f"cannot read the host file {path}: {error.strerror}") from None
    # Only comments can hold anything but ASCII, so their encoding does not matter.
    lines = content.decode("utf-8-sig", "replace").splitlines()
    entries = ((f"{path}, line {number}", line.partition("#")[0]) for number, line in enumerate(lines, 1))
    return _gather(str(path), entries)


def place(hosts: list[Host], ranks: int | None, default_slots: int) -> dict[str, int]:
    """How many ranks each host gets, in rank order.

    Without `ranks` every slot is filled. With it, stated slots fill in order, hosts that state none
    share evenly, and ranks beyond the slots go round again.
    """
    if ranks is None:
        return {host.name: host.slots or min(default_slots, host.limit or default_slots) for host in hosts}
    counts = dict.fromkeys((host.name for host in hosts), 0)
    left = ranks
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


def _gather(source: str, entries: Iterable[tuple[str, str]]) -> list[Host]:
    hosts: dict[str, Host] = {}
    for where, entry in entries:
        if not entry.strip():
            continue
        try:
            host = _parse(entry)
        except ValueError as error:
            raise LaunchError(f"{where}: {error}") from None
        if earlier := hosts.get(host.name.lower()):
            # Schedulers list a host once for each slot.
            limit = earlier.limit + host.limit if earlier.limit and host.limit else None
            host = Host(earlier.name, (earlier.slots or 1) + (host.slots or 1), limit)
        hosts[host.name.lower()] = host
    if not hosts:
        raise LaunchError(f"{source} names no host")
    return list(hosts.values())


def _parse(entry: str) -> Host:
    if "\0" in entry:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    first, *words = re.sub(r" ?([:=]) ?", r"\1", " ".join(entry.split())).split()
    name, colon, slots = first.partition(":")
    if "@" in name:
        raise ValueError(f"{first[:80]!r} names a user; set User for this host in ~/.ssh/config instead")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{first[:80]!r} is not a host name or IPv4 address; {_FORMS}")
    settings = {"slots": slots} if colon else {}
    for word in words:
        key, equals, value = word.lower().partition("=")
        if not equals or key not in _SETTINGS or _SETTINGS[key] in settings:
            raise ValueError(f"unexpected {word[:80]!r} after {first[:80]!r}; {_FORMS}")
        settings[_SETTINGS[key]] = value
    for value in settings.values():
        if not _COUNT.fullmatch(value):
            raise ValueError(f"{name} needs a number of slots from 1 to 99999, not {value[:80]!r}; {_FORMS}")
    host = Host(name, **{key: int(value) for key, value in settings.items()})
    if host.slots and host.limit and host.slots > host.limit:
        raise ValueError(f"{name} has more slots than max_slots")
    return host
