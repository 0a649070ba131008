import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from libai.data import Instance, build_nlp_train_loader
from libai.errors import DataError


class Calls:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Instance(value=self.function())


def batches(function, **options):
    return iter(build_nlp_train_loader(Calls(function), 1, num_workers=2, **options)[0])


def test_workers_outlast_stop_signals_and_end_with_the_iterator():
    stream = batches(os.getpid)
    pids = {next(stream).value[0] for _ in range(2)}
    assert len(pids - {os.getpid()}) == 2
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGINT)
    assert {next(stream).value[0] for _ in range(8)} == pids
    del stream
    assert not any(map(psutil.pid_exists, pids))


def test_errors_arrive_as_they_were_raised():
    class BadRow(DataError):
        def __init__(self, file, line):
            super().__init__(f"{file}, line {line}")

    for error, kind in [(DataError("a\nb"), DataError), (BadRow("f", 3), DataError), (KeyError(1), KeyError)]:

        def fail(error=error):
            raise error

        with pytest.raises(kind) as caught:
            next(batches(fail))
        assert str(caught.value) == str(error)
        assert "in fail" in str(caught.value.__cause__)


def test_a_killed_worker_is_reported():
    stream = batches(os.getpid)
    os.kill(next(stream).value[0], signal.SIGKILL)
    with pytest.raises(DataError, match="ended with signal 9"):
        for _ in range(6):
            next(stream)


def test_worker_init_fn_runs_in_each_worker():
    numbers = []
    stream = batches(lambda: list(numbers), worker_init_fn=numbers.append)
    assert [next(stream).value for _ in range(4)] == [[[0]], [[1]], [[0]], [[1]]]


def test_workers_die_with_their_rank():
    script = (
        "import os, time; from tests.data.test_workers import batches\n"
        "next(batches(lambda: (os.write(1, b'%d\\n' % os.getpid()), time.sleep(100))))"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=root) as rank:
        try:
            lines = (line for line in rank.stdout if line.strip().isdigit())
            workers = [psutil.Process(int(next(lines))) for _ in range(2)]
        finally:
            rank.kill()
        rank.communicate(timeout=30)  # the pipe closes only once the workers are gone too
    assert len({worker.pid for worker in workers} - {rank.pid}) == 2
