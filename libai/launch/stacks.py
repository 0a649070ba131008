"""What each rank was doing when the launcher looked, and what that says about who waits for whom."""

import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

SAME_CALLS = (
    "Every rank must make the same collective calls in the same order. Reading a global tensor, as with .item(), "
    ".numpy() or print, is such a call, so it must not stand under `if is_main_process()`."
)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}


@dataclass(frozen=True)
class Sighting:
    """One look at one rank.

    `state` is "python" if the interpreter answered a signal, which it also does in `sleep` or a blocking read.
    Otherwise the rank is in a native call: "computing" if it uses the CPU, and "waiting" if it does not. A rank
    that did not even write its stack is "frozen".
    """

    rank: int
    state: str
    stack: str  # as faulthandler writes it: the innermost frame first

    @property
    def frames(self) -> list[tuple[str, ...]]:
        """File, line and function of each frame, from the outermost, without the launcher's own."""
        found = (match.groups() for match in map(_FRAME.fullmatch, self.stack.splitlines()) if match)
        # faulthandler writes other characters than ASCII as escapes.
        frames = [tuple(map(_unescape, frame)) for frame in found]
        return [frame for frame in reversed(frames) if not Path(frame[0]).is_relative_to(_PACKAGE / "launch")]

    @property
    def place(self) -> str:
        """The innermost line that says why the rank is here: one of the user's, or of LiBai above its plumbing."""
        telling = [frame for frame in self.frames if not _is_plumbing(Path(frame[0]))] or self.frames
        return "{}:{} in {}".format(*telling[-1]) if telling else "an unknown line"


def _unescape(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode("unicode_escape", "replace")


def _is_plumbing(file: Path) -> bool:
    if file.is_relative_to(_PACKAGE):
        return file.relative_to(_PACKAGE).parts[0] in ("parallel", "runtime")
    return any(map(file.is_relative_to, _LIBRARIES))


def explain(sightings: Sequence[Sighting]) -> str:
    """Each rank's stack, then who waits for whom. Ranks with the same stack share one entry."""
    alike: dict[tuple, list[Sighting]] = defaultdict(list)
    for sighting in sorted(sightings, key=lambda sighting: sighting.rank):
        alike[sighting.state, tuple(sighting.frames)].append(sighting)
    lines = []
    for (_, frames), group in alike.items():
        if frames:
            lines.append(f"Stack of {_ranks(group)} (most recent call last):")
            lines += ['  File "{}", line {}, in {}'.format(*frame) for frame in frames]
    lines += [f"{_ranks(group).capitalize()}: {_activity(group[0])}." for group in alike.values()]

    waiting = [sighting for sighting in sightings if sighting.state == "waiting"]
    others = [sighting for sighting in sightings if sighting.state != "waiting"]
    if waiting and others:
        verb = "waits" if len(waiting) == 1 else "wait"
        lines.append(f"{_ranks(waiting).capitalize()} {verb} for {_ranks(others)}.")
    elif len(waiting) > 1:
        lines.append(f"{_ranks(waiting).capitalize()} wait for each other. {SAME_CALLS}")
    elif len(others) > 1:
        lines.append("No rank waits for another.")
    return "\n".join(lines)


def _activity(sighting: Sighting) -> str:
    return {
        "python": f"in Python code at {sighting.place}",
        "computing": f"computing at {sighting.place}",
        "waiting": f"blocked in a native call at {sighting.place}",
        "frozen": "no answer, as from a process that is stopped or that waits for a disk or for its host",
    }[sighting.state]


def _ranks(sightings: Iterable[Sighting]) -> str:
    *first, last = sorted(sighting.rank for sighting in sightings)
    return f"ranks {', '.join(map(str, first))} and {last}" if first else f"rank {last}"
