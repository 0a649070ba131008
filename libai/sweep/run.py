"""Runs the points of a sweep in turn, and keeps a record of them so that a second start goes on."""

import json
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from libai.config.text import write_text
from libai.errors import ConfigError, TrainingError
from libai.report import write_report
from libai.report.plots import require_plotly
from libai.sweep.grid import Point
from libai.sweep.table import table_of
from libai.utils.failure import INTERRUPTED, TERMINATED
from libai.utils.json_files import read_object

VERSION = 1
DEFAULT_SCRIPT = "libai.engine.main:main"
_STATUSES = "unfinished", "finished", "diverged", "failed"
# A script's arguments and the command to record, to the cause of its failure and its exit code.
Start = Callable[[str, Sequence[str], str], tuple[str, int]]


def run_sweep(
    config: str,
    ranks: str,
    points: Sequence[Point],
    overrides: Sequence[str],
    start: Start,
    script: str | None = None,
) -> int:
    """Returns the exit code, which is 0 if every point has finished or diverged. `script` is the user's own."""
    require_plotly()
    with tempfile.TemporaryDirectory() as scratch:
        request = Path(scratch, "points.json")
        values = [point.values for point in points]
        request.write_text(json.dumps(dict(config=config, overrides=overrides, points=values, script=script)))
        message, code = start("libai.sweep.check:main", [str(request)], "libai sweep")
        if code:
            _say(message)
            return code
        checked = json.loads(request.with_suffix(".checked").read_text())
    if len({each["root"] for each in checked}) > 1:
        raise ConfigError("train.output_dir differs between the points. Give one for the whole sweep.")
    root = Path(checked[0]["root"])
    record = _Record(root / "sweep.json")

    for number, (point, facts) in enumerate(zip(points, checked, strict=True), 1):
        title = f"Point {number} of {len(points)}: {shlex.join(point.overrides)}"
        earlier = record.status(point, facts["digest"]) if (root / point.name).is_dir() else None
        if earlier in ("finished", "diverged"):
            _say(f"{title} has already {earlier}.")
            continue
        _say(title)
        # The checkpoints of another config must not be resumed, so the point counts as begun only once they are gone.
        if earlier is None:
            _set_aside(root / point.name)
        record.note(point, facts["digest"], "unfinished")
        words = [*overrides, *point.overrides, *facts["folders"], *["--resume"] * (earlier is not None)]
        arguments = ["--config-file", config, *words]
        if script:
            command = ["python", "-m", "libai.launch", "--nproc", ranks, script, *arguments]
        else:
            command = ["libai", "train", config, ranks, *words]
        message, code = start(script or DEFAULT_SCRIPT, arguments, shlex.join(command))
        if code in (INTERRUPTED, TERMINATED):
            _say(f"{message}\nThe same command goes on with the sweep.")
            return code
        diverged = f"{TrainingError.__name__}: " in message
        record.note(point, facts["digest"], "diverged" if diverged else "failed" if code else "finished")
        if message:
            _say(message)

    statuses = [record.points[point.name]["status"] for point in points]
    print(table_of(root, points, statuses, checked[0]["metric"], checked[0]["mode"]))
    if folders := [root / point.name for point in points if (root / point.name / "config.yaml").exists()]:
        write_report(folders, root / "report.html")
        print(f"Wrote {root / 'report.html'}")
    return int("failed" in statuses)


def _set_aside(folder: Path) -> None:
    if folder.exists():
        earlier = folder.parent / "previous"
        earlier.mkdir(exist_ok=True)
        place = folder.rename(Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=earlier)))
        _say(f"Its config has changed, so the earlier run has moved to {place}.")


class _Record:
    """sweep.json: for each point's folder, the digest of its config and how far it came."""

    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_object(path, ConfigError) if path.exists() else dict(version=VERSION, points={})
        if content.get("version") != VERSION:
            raise ConfigError(
                f"{path} has version {content.get('version')!r}, and this LiBai reads {VERSION}."
            )
        self.points: dict[str, Any] = content.get("points")  # type: ignore[assignment]
        if not isinstance(self.points, dict):
            raise ConfigError(f'{path} has no "points" object. Delete the file to run all points afresh.')
        for name, entry in self.points.items():
            if not isinstance(entry, dict) or entry.get("status") not in _STATUSES:
                raise ConfigError(f'{path}: the "status" of {name} must be one of {", ".join(_STATUSES)}.')

    def status(self, point: Point, digest: str) -> str | None:
        entry = self.points.get(point.name, {})
        return entry["status"] if entry.get("config") == digest else None

    def note(self, point: Point, digest: str, status: str) -> None:
        self.points[point.name] = dict(config=digest, status=status)
        write_text(self._path, json.dumps(dict(version=VERSION, points=self.points), indent=1) + "\n")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
