"""Time limits. Rank 0 writes down its next deadline and the launcher watches it, as a rank may hang in C++."""

import json
import time
from pathlib import Path
from typing import Any

from libai.bench.train.job import STARTUP_TIMEOUT_MS
from libai.config.text import write_text


class Deadline:
    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self._path = path
        self._limits = {"startup_timeout_ms": job.get("startup_timeout_ms", STARTUP_TIMEOUT_MS)}
        self._limits["timeout_ms"] = job.get("timeout_ms")
        self.missed = False

    def begin(self, work: str, measured: bool = False) -> None:
        """Rank 0 starts on `work`. If it has come too late, it waits for the launcher to end the run."""
        while self.check():
            time.sleep(1)
        self._set(work, measured)

    def _set(self, work: str, measured: bool = False) -> None:
        key = "timeout_ms" if measured and self._limits["timeout_ms"] else "startup_timeout_ms"
        cause = f"Timeout: {work} took longer than {key}={self._limits[key]}. All ranks were ended."
        write_text(self._path, json.dumps([time.monotonic() + self._limits[key] / 1000, cause]))

    def check(self) -> str:
        """Why the run must end, if it must. The first call starts the clock for start-up."""
        if not self._path.exists():
            self._set("start-up")
        now = time.monotonic()  # taken first, so that a deadline met meanwhile does not count as missed
        deadline, cause = json.loads(self._path.read_text())
        self.missed |= now > deadline
        return cause if now > deadline else ""
