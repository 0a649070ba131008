"""Starts a launcher in the background, and watches it from outside."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.ranks import launch_env

SCRIPT = Path(__file__).with_name("rank_script.py")
PATIENCE = 240  # only a hang takes this long, even on a loaded machine


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE} s\n{explain()}"
        time.sleep(0.05)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Background(contextlib.AbstractContextManager):
    def __init__(self, command, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=launch_env(env), cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None)
        assert self.output.count(text) >= count, self.output

    def finish(self):
        wait_until(lambda: self.process.poll() is not None, lambda: self.output)
        return self.process.returncode

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)
