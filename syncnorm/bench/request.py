"""One job of a benchmark run, as the command line hands it to the ranks."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    suites: list[str]
    device: str
    full: bool
    folder: str
    only: list[str]
    without: list[str]
    deadline: float  # by `time.time`
    command: str

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Request":
        return cls(**json.loads(text))

    @property
    def filtered(self) -> bool:
        return bool(self.only or self.without)

    def path(self, suite: str, ranks: int) -> Path:
        """A filtered run has a file of its own, so that it never replaces a whole suite's data."""
        stem = f"{suite}-{ranks}" if suite == "scaling" else suite
        return Path(self.folder, f"{stem}{'.filtered' * self.filtered}.json")
