"""Writers that take a run's scalars from the `EventStorage` to the log, `metrics.json` and dashboards."""

import contextlib
import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from libai.config.compare import read_flat, without_secrets
from libai.errors import ConfigError
from libai.utils import first_write
from libai.utils.event_storage import EventStorage, HistoryBuffer, get_event_storage
from libai.utils.extras import needs_extra

__all__ = [
    "CommonMetricPrinter",
    "EventStorage",
    "EventWriter",
    "HistoryBuffer",
    "JSONWriter",
    "TensorboardXWriter",
    "WandbWriter",
    "format_duration",
    "get_event_storage",
    "truncate_metrics",
]

logger = logging.getLogger(__name__)


def format_duration(seconds: float) -> str:
    """H:MM:SS, with as many hours as it takes."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """An error in writing to a file that is already open does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


class EventWriter:
    """Reads the current `EventStorage` in `write`, which may be called twice in one iteration."""

    def write(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class CommonMetricPrinter(EventWriter):
    """Logs one line of progress, and stores `eta_seconds`.

    A line covers the iterations since the line before it, and no others: losses are their median, and
    times and throughput their mean. So when every iteration is logged, a line shows that iteration's own.
    """

    def __init__(self, batch_size: int, max_iter: int) -> None:
        self._batch_size = batch_size
        self._max_iter = max_iter
        self._previous: tuple[int, int] | None = None  # iteration and tokens at the last line

    def write(self) -> None:
        storage = get_event_storage()
        iteration, histories = storage.iter, storage.histories()
        if self._previous is None:
            window = iteration + 1 - storage.start_iter
            # A resumed run's total includes the tokens from before it started.
            tokens_per_iter = storage.tokens / (iteration + 1)
        else:
            window = iteration - self._previous[0]
            if window == 0:
                return
            tokens_per_iter = (storage.tokens - self._previous[1]) / window
        self._previous = (iteration, storage.tokens)

        fields = []
        if "time" in histories:
            # The median leaves out the first iteration's compilation.
            eta = histories["time"].median(1000) * max(self._max_iter - iteration - 1, 0)
            storage.put_scalar("eta_seconds", eta, smoothing_hint=False)
            fields.append(f"eta: {format_duration(eta)}")
        figures = [name for name in storage.outputs if "loss" not in name and name in histories]
        fields += [f"iteration: {iteration}/{self._max_iter}", f"consumed_samples: {storage.samples}"]
        fields += [
            f"{name}: {histories[name].median(window):.4g}" for name in (*_loss_names(storage), *figures)
        ]
        times = {name: histories[name].avg(window) for name in ("time", "data_time") if name in histories}
        fields += [f"{name}: {seconds:.4f} s/iter" for name, seconds in times.items()]
        if times.get("time", 0) > 0:
            fields.append(f"total_throughput: {self._batch_size / times['time']:.2f} samples/s")
            if tokens_per_iter > 0:
                fields.append(f"token_throughput: {tokens_per_iter / times['time']:.0f} tokens/s")
        if "gflops" in histories:
            fields.append(f"compute: {histories['gflops'].avg(window):.1f} GFLOP/s")
        if "lr" in histories:
            fields.append(f"lr: {histories['lr'].latest():.2e}")
        logger.info("  ".join(fields))


def _loss_names(storage: EventStorage) -> list[str]:
    """`total_loss`, then its terms if there are several. Evaluation losses are unsmoothed and left out."""
    hints = storage.smoothing_hints()
    terms = [name for name in hints if hints[name] and "loss" in name and name != "total_loss"]
    if "total_loss" not in hints:
        return terms
    return ["total_loss", *terms] if len(terms) > 1 else ["total_loss"]


class _Unwritten:
    """Hands out each of the storage's newest values once, grouped by iteration, oldest first."""

    def __init__(self, window_size: int) -> None:
        self._window_size = window_size
        self._written: dict[str, int] = {}

    def take(self) -> list[tuple[int, dict[str, float]]]:
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        latest = get_event_storage().latest_with_smoothing_hint(self._window_size)
        for name, (value, iteration) in latest.items():
            if self._written.get(name) != iteration:
                self._written[name] = iteration
                rows[iteration][name] = value
        return sorted(rows.items())


class JSONWriter(EventWriter):
    """Appends one line of strict JSON per written iteration; a value that is not finite becomes null.

    Smoothed scalars are the median of their last `window_size` values. A value recorded after its
    iteration's row was written, as by a hook that runs after the writers, joins that row at the next write.
    """

    def __init__(self, json_file: str | os.PathLike, window_size: int = 20) -> None:
        self._path = Path(json_file).absolute()
        self._file: Any = None  # The first write opens it: until then it may be an earlier run's.
        self._unwritten = _Unwritten(window_size)
        self._row: dict[str, Any] = {}
        self._row_offset = 0

    def write(self) -> None:
        if self._file is None:
            first_write.announce(self._path.parent)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            self._file = self._path.open("r+b")
        for iteration, scalars in self._unwritten.take():
            if self._row.get("iteration") != iteration:
                self._row, self._row_offset = {}, self._file.seek(0, os.SEEK_END)
            self._row.update({name: x if math.isfinite(x) else None for name, x in scalars.items()})
            self._row["iteration"] = iteration
            # A row only grows, so one write covers its earlier form and a kill cannot lose it.
            with _naming(self._file.name):
                self._file.seek(self._row_offset)
                self._file.write(json.dumps(self._row, sort_keys=True, allow_nan=False).encode() + b"\n")
                self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            with _naming(self._file.name):
                self._file.close()


def truncate_metrics(json_file: str | os.PathLike, start_iter: int, dropped_file: Path | None = None) -> None:
    """Atomically drop the rows that a run resuming at `start_iter` will write again, and any torn line.

    If any rows are dropped, they are first written to `dropped_file`.
    """
    path = Path(json_file)
    if not path.exists():
        return
    draft = path.with_name(path.name + ".tmp")
    dropped: list[Any] = []
    with path.open("rb") as old, draft.open("wb") as new:
        for number, line in enumerate(old, 1):
            if not line.strip():
                continue
            try:
                keep = json.loads(line)["iteration"] < start_iter
            except (ValueError, KeyError, TypeError):
                logger.warning("Dropped line %d of %s, which is not a complete row.", number, path)
                continue
            (new.write if keep else dropped.append)(line.removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n")
        new.flush()
        os.fsync(new.fileno())
    if dropped and dropped_file is not None:
        dropped_file.write_bytes(b"".join(dropped))
    draft.replace(path)


class TensorboardXWriter(EventWriter):
    """Writes scalars and images as TensorBoard events. Other keywords go to `tensorboardX.SummaryWriter`.

    In a resumed run it hides the earlier run's events from the first repeated iteration on.
    """

    def __init__(self, log_dir: str | os.PathLike, window_size: int = 20, **kwargs: Any) -> None:
        self._log_dir = os.fspath(log_dir)
        self._options = kwargs
        self._unwritten = _Unwritten(window_size)
        self._writer: Any = None

    def write(self) -> None:
        storage = get_event_storage()
        with _naming(self._log_dir):
            if self._writer is None:
                self._open(storage.start_iter)
            for iteration, scalars in self._unwritten.take():
                for name, value in scalars.items():
                    self._writer.add_scalar(name, value, iteration)
            for name, image, iteration in storage.take_images():
                self._writer.add_image(name, image.numpy() if hasattr(image, "numpy") else image, iteration)
            self._writer.flush()

    def _open(self, start_iter: int) -> None:
        from tensorboardX import SummaryWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        first_write.announce(self._log_dir)
        # TensorBoard reads files in the order of their names, which otherwise hold only the second of creation.
        options: dict[str, Any] = {"filename_suffix": f".{time.time_ns()}", **self._options}
        first_step = options.pop("purge_step", start_iter)
        self._writer = SummaryWriter(self._log_dir, **options)
        if not options.get("write_to_disk", True):
            return
        # tensorboardX queues events for a thread. On a full disk the thread dies and the queue blocks for ever.
        events = self._writer.file_writer.event_writer
        events.add_event = events._ev_writer.write_event
        # TensorBoard takes the first START event for the run's beginning, and drops the repeated steps only at
        # a later one. The earlier files may have none, so a resumed run writes two.
        for _ in range(0 if first_step is None else 2 if first_step else 1):
            start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
            self._writer.file_writer.add_event(start)

    def close(self) -> None:
        if self._writer is not None:
            with _naming(self._log_dir):
                self._writer.close()
            self._writer = None


class WandbWriter(EventWriter):
    """Sends scalars, and the config.yaml in `log_dir`, to Weights & Biases. Other keywords go to `wandb.init`.

    A resumed run is a new W&B run in the same group, because W&B cannot take back repeated iterations.
    """

    def __init__(self, log_dir: str | os.PathLike, window_size: int = 20, **kwargs: Any) -> None:
        try:
            import wandb
        except ImportError:
            raise ConfigError(
                f"Weights & Biases {needs_extra('wandb')}. Or set train.wandb.enabled=False."
            ) from None
        folder = self._folder = Path(log_dir).absolute()
        self._has_config = "config" in kwargs
        try:
            self._run = wandb.init(**{"dir": folder, "group": folder.name, **kwargs})
        except wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
            ) from None
        # W&B's own step may never go back, but a later hook's value belongs to an earlier iteration.
        self._run.define_metric("*", step_metric="iteration")
        self._unwritten = _Unwritten(window_size)

    def write(self) -> None:
        if not self._has_config:  # Before the first update, config.yaml may still be an earlier run's.
            first_write.announce(self._folder)
            saved = read_flat(path) if (path := self._folder / "config.yaml").exists() else {}
            self._run.config.update({key: without_secrets(key, value) for key, value in saved.items()})
            self._has_config = True
        for iteration, scalars in self._unwritten.take():
            self._run.log({**scalars, "iteration": iteration})

    def close(self) -> None:
        self._run.finish()
