"""The sequence of exchanges on one communicator, and what keeps the ranks in step along it.

Allreduces of different lengths hang or crash MPI, Gloo and NCCL, so ranks that have diverged must still
send the same length. They share a verified history, and the length of each allreduce is a function of that
history alone: what followed the previous exchange before. A shorter message is padded to it. A longer one
first sends that much, header included, and follows in full once the header has matched.
"""

import hashlib
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from syncnorm.comm.errors import JobError

HEADER = 4  # doubles in front of every payload
FIRST_GUESS = HEADER + 8200  # a forward of 2,048 channels fits, so even a first step needs no second round
PATIENCE = 16  # padded messages in a row, after which the shorter length becomes the prediction

Link = TypeVar("Link")


class Stop:
    """An exchange as its channel sees it: a place that all ranks must reach together."""

    __slots__ = ("__weakref__", "identity", "length", "next_length", "padded", "place", "serial")

    def __init__(self, place: str, length: int = 0, serial: int = 0, identity: str | None = None) -> None:
        self.place, self.length, self.serial = place, length, serial
        self.identity = identity or place  # what the ranks compare; `place` is for messages
        self.next_length = 0  # 0 until something has followed it
        self.padded = 0

    def describe(self) -> str:
        """Tells apart even layers of one name."""
        return f"{self.place} ({self.length - HEADER} sums; number {self.serial} in order of first use)"

    def header(self, ranks: int = 1) -> tuple[float, ...]:
        """The header summed over `ranks` ranks that are all here.

        It holds two 18-bit hashes t with their squares. Σt = n·t and Σt² = n·t² hold on one rank only if
        every t is the same, so all ranks see a mismatch at once. The sums are exact up to 2¹⁷ ranks.
        """
        digest = hashlib.blake2b(ascii((self.identity, self.length, self.serial)).encode(), digest_size=8)
        number = int.from_bytes(digest.digest())
        first, second = number % 2**18, (number >> 18) % 2**18
        return tuple(float(ranks * term) for term in (first, first**2, second, second**2))


class Channel(Generic[Link]):
    """`count` and `waiting` are all that a healthy exchange does for the watchdog, which samples them."""

    link: Link

    def __init__(self, key: str, members: tuple[int, ...], rank: int) -> None:
        self.key = key  # the same on every member
        self.members, self.rank = members, rank  # as the job numbers them
        self.count = 0  # exchanges entered
        self.waiting: Stop | None = None
        self.failure: JobError | None = None
        self._previous = Stop("the start")
        self._longest = FIRST_GUESS

    def connect(self, make_link: Callable[[], Link], place: str) -> None:
        self.count, self.waiting = 1, Stop(place)
        try:
            self.link = make_link()
        except BaseException as error:
            self.close(f"This group is unusable: connecting it was cut short by {error!r}.")
            raise
        finally:
            self.waiting = None

    def usable(self) -> Self:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)
        return self

    def enter(self, stop: Stop) -> int:
        """The length that every rank sends next, wherever it is. The caller clears `waiting` afterwards."""
        if self.failure is not None:
            self.usable()
        if self.waiting is not None:
            raise JobError(
                f"Two threads are in one group at once, in {self.waiting.place} and in {stop.place}. "
                "Their order would differ between ranks: run synchronized layers from one thread at a time."
            )
        previous = self._previous
        self.count += 1
        self._previous = self.waiting = stop
        if previous.next_length != stop.length:
            return self._mispredict(previous, stop.length)
        previous.padded = 0
        return stop.length

    def _mispredict(self, previous: Stop, length: int) -> int:
        predicted = previous.next_length or self._longest
        self._longest = max(self._longest, length)
        previous.padded += 1
        if length > previous.next_length or previous.padded >= PATIENCE:
            previous.next_length, previous.padded = length, 0
        return predicted

    def close(self, reason: str) -> None:
        self.failure = self.failure or JobError(reason)

    def progress(self) -> tuple[int, Stop | None]:
        """The number of the latest exchange that this rank has reached, and its stop if it is still there."""
        return self.count, self.waiting

    def late_mismatch(self) -> Stop | None:
        """Where the ranks diverged, if the host did not wait to see it."""
        return None
