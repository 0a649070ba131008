"""Keeping two live runs out of one checkpoint folder. Rank 0 holds the claim; it ends with the process."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from pathlib import Path

import psutil

from libai.checkpoint.store import LocalStore, Store
from libai.errors import CheckpointError

logger = logging.getLogger(__name__)
CLAIM = ".checkpoints.lock"
GRACE_SECONDS = 3.0  # for the ranks of a killed run to go
BEAT_SECONDS = 10.0


def _taken(store: Store, holder: str = "") -> CheckpointError:
    return CheckpointError(
        f"Another live run{holder} saves its checkpoints in {store.show()}. Stop it, or use another folder."
    )


class FileLock:
    """A POSIX lock, which forked data workers do not inherit."""

    def __init__(self, store: LocalStore) -> None:
        try:
            os.makedirs(store.root, exist_ok=True)
            descriptor = os.open(store.path(CLAIM), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise CheckpointError(f"Cannot write in {store.show()}: {error.strerror}.") from None
        weakref.finalize(self, os.close, descriptor)
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    logger.warning("%s cannot be locked, so nothing keeps a second run out.", store.show())
                    return
            if time.monotonic() > deadline:
                raise _taken(store)
            time.sleep(0.05)

    def check(self) -> None:
        """The kernel never gives the lock to another."""


def _process_table() -> str:
    """Equal for two processes only if a process id means the same to both."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Lease:
    """Object stores have no locks. The holder keeps rewriting a file, and one left unchanged has expired."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._wait_for_holder()
        self._identity = dict(
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            table=_process_table(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
        )
        self._renew()
        threading.Thread(target=self._beat, args=(weakref.ref(self),), daemon=True).start()

    def check(self) -> None:
        """Called before each commit: of two runs that started at once, only the later writer goes on."""
        holder = self._holder()
        if holder and holder.get("token") != self._identity["token"]:
            raise _taken(self._store, f" on {holder.get('host')}")

    def _holder(self) -> dict:
        try:
            return dict(json.loads(self._store.read(CLAIM, 4096) or b"{}"))
        except (ValueError, TypeError):
            return {}

    def _wait_for_holder(self) -> None:
        holder = self._holder()
        if not holder or (holder.get("table"), holder.get("pid")) == (_process_table(), os.getpid()):
            return
        here = holder.get("table") == _process_table()
        patience = GRACE_SECONDS if here else 3 * BEAT_SECONDS
        if not here:
            logger.info(
                "Watching for %g s whether the run on %s is still alive.", patience, holder.get("host")
            )
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and self._holder() == holder:
            if here and not _is_running(holder["pid"], holder["started"]):
                return
            time.sleep(patience / 30)
        if here or self._holder() != holder:
            raise _taken(self._store, f" on {holder.get('host')}")

    def _renew(self) -> None:
        self._store.publish(CLAIM, json.dumps({**self._identity, "beat": time.time()}).encode())

    @staticmethod
    def _beat(reference: "weakref.ref[Lease]") -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            if (lease := reference()) is None:
                return
            with contextlib.suppress(CheckpointError):  # the next save reports it
                lease.check()
                lease._renew()
            del lease


# Checkpointers of one process share their claim on a folder, which lasts while any of them does.
_held: "weakref.WeakValueDictionary[str, FileLock | Lease]" = weakref.WeakValueDictionary()


def claim(store: Store) -> FileLock | Lease:
    key = os.path.realpath(store.root) if isinstance(store, LocalStore) else store.location
    if (held := _held.get(key)) is None:
        held = _held[key] = FileLock(store) if isinstance(store, LocalStore) else Lease(store)
    return held
