"""Logging to the console and to `log.txt`, and messages that must not repeat too often."""

import io
import logging
import os
import sys
import time
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from libai.utils.failure import is_disk_full

__all__ = ["log_every_n", "log_every_n_seconds", "log_first_n", "setup_logger"]

_DATE = "%m/%d %H:%M:%S"
_installed: dict[str, list[logging.Handler]] = {}
_calls: Counter[tuple] = Counter()
_last_time: dict[tuple, float] = {}


def _raise_if_disk_full(error: BaseException | None, target: str) -> None:
    """`logging` would go on, and print a traceback for every line that it cannot write."""
    if isinstance(error, OSError) and is_disk_full(error):
        raise OSError(error.errno, error.strerror, target) from None


class _File(logging.FileHandler):
    """Until `release_lines`, the lines are kept in memory and the file is not touched."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self.stream = io.StringIO()  # type: ignore[assignment]

    def release_lines(self) -> None:
        if isinstance(held := self.stream, io.StringIO):
            stream = self._open()
            if self.stream is not held:  # Opening the file moved an earlier run aside, which released them.
                stream.close()
                return
            self.setStream(stream)
            try:
                self.stream.write(held.getvalue())
                self.flush()
            except OSError as error:
                _raise_if_disk_full(error, self.baseFilename)
                raise

    def handleError(self, record: logging.LogRecord) -> None:
        _raise_if_disk_full(sys.exc_info()[1], self.baseFilename)
        super().handleError(record)


class _Console(logging.Handler):
    """Prints to whatever `sys.stdout` is at the time, above any progress bar."""

    def __init__(self, name: str, abbreviation: str, color: bool) -> None:
        super().__init__()
        self._root, self._abbreviation, self._color = name, abbreviation, color

    def emit(self, record: logging.LogRecord) -> None:
        try:
            source = record.name.replace(self._root, self._abbreviation, 1)
            head = self._paint(f"[{time.strftime(_DATE, time.localtime(record.created))} {source}]:", 32)
            if record.levelno >= logging.WARNING:
                head += " " + self._paint(record.levelname, 33 if record.levelno < logging.ERROR else 31)
            with tqdm.external_write_mode(nolock=True):
                print(head, self.format(record), flush=True)
        except Exception as error:
            _raise_if_disk_full(error, "standard output")
            self.handleError(record)

    def _paint(self, text: str, code: int) -> str:
        wanted = self._color and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        return f"\x1b[{code}m{text}\x1b[0m" if wanted else text


def setup_logger(
    output: str | os.PathLike | None = None,
    distributed_rank: int = 0,
    *,
    color: bool = True,
    name: str = "libai",
    abbrev_name: str | None = None,
    held: bool = False,
) -> logging.Logger:
    """Send the logger `name` to the console, on rank 0 only, and to a file.

    `output` is a file ending in `.txt` or `.log`, or a folder that gets `log.txt`; other ranks add
    `.rank<N>` to the name. A later call replaces the earlier one's console and file. With `held`, the
    file gets its lines only from `release_log` on.
    """
    logger = logging.getLogger(name)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False

    # With no handler at all, Python would print the other ranks' warnings itself.
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if distributed_rank == 0:
        handlers.append(_Console(name, abbrev_name or ("lb" if name == "libai" else name), color))
    if output is not None:
        path = Path(output)
        if path.suffix not in (".txt", ".log") or path.is_dir():
            path /= "log.txt"
        if distributed_rank > 0:
            path = path.with_name(f"{path.name}.rank{distributed_rank}")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = _File(path)
        file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", _DATE))
        for earlier in _installed.get(name, []):  # Lines that were still held back go into the new file.
            if isinstance(earlier, _File) and isinstance(earlier.stream, io.StringIO) and not held:
                file.stream.write(earlier.stream.getvalue())
        handlers.append(file)

    for handler in _installed.get(name, []):
        logger.removeHandler(handler)
        handler.close()
    for handler in handlers:
        logger.addHandler(handler)
    _installed[name] = handlers
    if not held:
        release_log(name)
    return logger


def release_log(name: str = "libai") -> None:
    """Write the lines that `setup_logger(..., held=True)` has kept back, and from now on each as it comes."""
    for handler in _installed.get(name, []):
        if isinstance(handler, _File):
            handler.release_lines()


def _caller(name: str | None) -> tuple[logging.Logger, tuple[str, int]]:
    """The logger to use, and the file and line that called one of the functions below."""
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__", "__main__")
    logger = logging.getLogger(name or ("libai" if module == "__main__" else module))
    return logger, (frame.f_code.co_filename, frame.f_lineno)


def log_first_n(
    lvl: int, msg: str, n: int = 1, *, name: str | None = None, key: str | tuple[str, ...] = "caller"
) -> None:
    """Log only the first `n` calls with the same "caller" (line of code), "message", or both."""
    logger, place = _caller(name)
    known = {"caller": place, "message": msg}
    parts = (key,) if isinstance(key, str) else key
    if not parts or not set(parts) <= known.keys():
        raise ValueError(f'key must be "caller", "message" or a tuple of both, not {key!r}.')
    identity = tuple(known[part] for part in parts)
    _calls[identity] += 1
    if _calls[identity] <= n:
        logger.log(lvl, msg)


def log_every_n(lvl: int, msg: str, n: int = 1, *, name: str | None = None) -> None:
    """Log the first call from this line of code, and every `n`th after it."""
    logger, place = _caller(name)
    if _calls[place] % n == 0:
        logger.log(lvl, msg)
    _calls[place] += 1


def log_every_n_seconds(lvl: int, msg: str, n: float = 1, *, name: str | None = None) -> None:
    """Log unless this line of code has done so in the last `n` seconds."""
    logger, place = _caller(name)
    now = time.monotonic()
    if place not in _last_time or now - _last_time[place] >= n:
        _last_time[place] = now
        logger.log(lvl, msg)
