import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from libai.utils.events import (
    CommonMetricPrinter,
    EventStorage,
    HistoryBuffer,
    JSONWriter,
    TensorboardXWriter,
    get_event_storage,
    truncate_metrics,
)
from tests.logs import logged


def rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_history_is_bounded_but_its_global_mean_is_not():
    values = np.random.default_rng(0).normal(size=50)
    history = HistoryBuffer(max_length=8)
    for value in values:
        history.update(value)
    assert history.values() == list(zip(values[-8:], range(42, 50), strict=True))
    assert history.median(4) == np.median(values[-4:])
    assert history.avg(100) == pytest.approx(values[-8:].mean())
    assert history.global_avg() == pytest.approx(values.mean())


def test_storage_scopes_names_and_smooths_only_on_request():
    with EventStorage(5) as storage:
        assert get_event_storage() is storage
        for value in (1, 9, 2, 100):
            storage.step()
            storage.put_scalar("raw", value, smoothing_hint=False)
            with storage.name_scope("a"):
                storage.put_scalars(x=value)
        assert storage.latest_with_smoothing_hint(3) == {"raw": (100, 9), "a/x": (9, 9)}
        with pytest.raises(ValueError, match="'raw' was first stored"):
            storage.put_scalar("raw", 1)
        with pytest.raises(KeyError, match="a/x"):
            storage.history("x")
    with pytest.raises(RuntimeError, match="EventStorage"):
        get_event_storage()


def test_a_line_covers_only_the_iterations_since_the_last_one():
    printer = CommonMetricPrinter(batch_size=8, max_iter=7214)
    with EventStorage(10) as storage, logged() as lines:
        for storage.iter, loss in enumerate([50, 60, 70, 3], 10):
            storage.samples, storage.tokens = 8 * (storage.iter + 1), 128 * (storage.iter + 1)
            storage.put_scalars(total_loss=loss, lm_loss=loss, time=0.5, data_time=0.125)
            storage.put_scalar("lr", 1e-4, smoothing_hint=False)
            if storage.iter >= 12:
                storage.put_evaluation({"lm_loss": 7.0})
                printer.write()
                printer.write()
    assert len(lines) == 2
    assert "total_loss: 60 " in lines[0] and " 256 tokens/s" in lines[0]
    assert lines[1] == (
        "eta: 1:00:00  iteration: 13/7214  consumed_samples: 112  total_loss: 3  time: 0.5000 s/iter  "
        "data_time: 0.1250 s/iter  total_throughput: 16.00 samples/s  token_throughput: 256 tokens/s  "
        "lr: 1.00e-04"
    )


def test_several_losses_are_named_and_images_have_no_tokens():
    with EventStorage() as storage, logged() as lines:
        storage.put_scalars(lm_loss=1, sop_loss=2, total_loss=3, time=1)
        CommonMetricPrinter(4, 10).write()
    assert "total_loss: 3  lm_loss: 1  sop_loss: 2" in lines[0] and "tokens" not in lines[0]


def test_rows_are_strict_exact_flushed_and_take_in_late_values(tmp_path):
    path = tmp_path / "new" / "metrics.json"
    writer = JSONWriter(path, window_size=1)
    with EventStorage() as storage:
        for storage.iter, loss in enumerate([0.1 + 0.2, float("nan"), float("inf")]):
            storage.put_scalar("total_loss", loss)
            writer.write()
            storage.put_scalar("late", storage.iter)
        writer.write()
    assert rows(path) == [
        {"iteration": 0, "total_loss": 0.30000000000000004, "late": 0},
        {"iteration": 1, "total_loss": None, "late": 1},
        {"iteration": 2, "total_loss": None, "late": 2},
    ]
    writer.close()


@pytest.mark.parametrize("start, newline", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_truncation_wherever_a_line_is_torn(tmp_path, start, newline):
    path = tmp_path / "metrics.json"
    truncate_metrics(path, 3)
    assert not path.exists()
    whole = start + b"".join(b'{"iteration": %d, "x": 1.5}' % i + newline for i in range(5))
    for size in range(len(whole) // 2 - 14, len(whole) // 2 + 45):
        path.write_bytes(whole[:size])
        with logged():
            truncate_metrics(path, 3)
        writer = JSONWriter(path)
        with EventStorage(3) as storage:
            storage.put_scalar("x", 2)
            writer.write()
        writer.close()
        kept = range(min(whole[:size].count(b"}"), 3))
        assert [row["iteration"] for row in rows(path)] == [*kept, 3]
    assert list(tmp_path.iterdir()) == [path]


def test_tensorboard_gets_each_value_once_and_purges_on_resume(tmp_path):
    writer = TensorboardXWriter(tmp_path, window_size=1)
    with EventStorage(4) as storage:
        for storage.iter in (4, 5):
            storage.put_scalar("total_loss", storage.iter / 2)
            writer.write()
            writer.write()
    writer.close()
    [file] = tmp_path.glob("events.out.tfevents.*")
    data, events = file.read_bytes(), []
    while data:  # records of length, checksum, event, checksum
        [size] = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    scalars = [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value]
    assert scalars == [(4, "total_loss", 2.0), (5, "total_loss", 2.5)]
    assert [e.step for e in events if e.session_log.status == SessionLog.START] == [4, 4]  # the second purges


def test_event_files_sort_in_the_order_of_their_runs(tmp_path):
    files = []
    for start in 9, 10, 10, 0:
        writer = TensorboardXWriter(tmp_path)
        with EventStorage(start):
            writer.write()
        writer.close()
        files += set(tmp_path.iterdir()) - set(files)
    assert len(files) == 4 and files == sorted(files)
