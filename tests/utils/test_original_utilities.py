"""The small utilities that projects for the original LiBai import."""

import importlib
import sys

import pytest

from libai.utils import timer
from libai.utils.history_buffer import HistoryBuffer


def test_a_timer_counts_only_while_it_runs(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(timer, "perf_counter", lambda: now[0])
    watch = timer.Timer()
    for seconds, action in (2, watch.pause), (50, watch.resume), (4, watch.pause), (50, watch.is_paused):
        now[0] += seconds
        action()
    assert (watch.seconds(), watch.avg_seconds(), watch.is_paused()) == (6, 3, True)
    with pytest.raises(ValueError, match="already paused"):
        watch.pause()
    watch.reset()
    now[0] += 1
    assert (watch.seconds(), watch.avg_seconds(), watch.is_paused()) == (1, 1, False)
    with pytest.raises(ValueError, match="not paused"):
        watch.resume()


def test_a_history_keeps_its_last_values_and_the_mean_of_all():
    short, default = HistoryBuffer(max_length=2), HistoryBuffer()
    for value in range(20_000):
        short.update(value)
        default.update(value, iteration=2 * value)
    assert short.values() == [(19_998, 19_998), (19_999, 19_999)] and short.global_avg() == 9999.5
    assert default.values()[1] == (1, 2) and (default.median(3), default.avg(2)) == (19_998, 19_998.5)


def test_path_managers(tmp_path):
    from libai.utils import file_io
    from libai.utils.non_blocking_io import NonBlockingIO

    class Here(file_io.PathHandler):
        def _get_supported_prefixes(self):
            return ["here://"]

        def _get_local_path(self, path, **kwargs):
            return str(tmp_path / path.removeprefix("here://"))

    with file_io.PathManager.open(str(tmp_path / "a"), "w") as file:
        file.write("first")
    own = file_io.PathManager()
    own.register_handler(Here())
    with NonBlockingIO(lambda job: job(), own.open(own.get_local_path("here://a"), "a")) as file:
        file.write(", second")
    assert type(own) is file_io.PathManagerBase
    with file_io.file_lock(str(tmp_path / "a")), file_io.g_pathmgr.open(str(tmp_path / "a")) as file:
        assert file.read() == "first, second"


@pytest.mark.parametrize("name", ["libai.utils.file_io", "libai.utils.non_blocking_io"])
def test_without_iopath_the_extra_is_named(name, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    for hidden in "iopath.common", "iopath.common.non_blocking_io":
        monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(ImportError, match="`iopath` extra"):
        importlib.import_module(name)
