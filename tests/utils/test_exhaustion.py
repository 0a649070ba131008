"""A full disk or memory gives one message. Every write to /dev/full fails as on a full disk."""

import os

import numpy as np
import psutil
import pytest
import tokenizers

from libai.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from libai.utils.failure import describe
from libai.utils.logger import setup_logger


def message_of(work):
    with pytest.raises((OSError, MemoryError)) as caught:
        work()
    message, code = describe(caught.value)
    assert code == 1 and "\n" not in message
    return message


def test_the_log(tmp_path, capsys):
    (tmp_path / "log.txt").symlink_to("/dev/full")
    logger = setup_logger(tmp_path, name="on_a_full_disk")
    assert f"The disk is full: a write to {tmp_path}/log.txt" in message_of(lambda: logger.info("a line"))
    assert not capsys.readouterr().err


def test_the_metrics(tmp_path):
    (tmp_path / "metrics.json").symlink_to("/dev/full")
    writer = JSONWriter(tmp_path / "metrics.json")
    with EventStorage() as storage:
        storage.put_scalar("loss", 1.0)
        for work in writer.write, writer.close:
            assert f"The disk is full: a write to {tmp_path}/metrics.json" in message_of(work)


def test_tensorboards_events(tmp_path):
    writer = TensorboardXWriter(tmp_path)
    with EventStorage() as storage, open("/dev/full", "wb") as full:
        writer.write()
        (file,) = (file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path)))
        os.dup2(full.fileno(), file.fd)
        for number in range(1000):  # More than tensorboardX's queue and the file's buffer hold.
            storage.put_scalar(f"loss_{number}", 1.0)
        assert f"The disk is full: a write to {tmp_path}" in message_of(writer.write)
        with open(tmp_path / "elsewhere", "wb") as roomy:
            os.dup2(roomy.fileno(), file.fd)
        writer.close()


def test_a_library_that_raises_no_os_error():
    with pytest.raises(Exception, match="No space left") as caught:
        tokenizers.Tokenizer(tokenizers.models.BPE()).save("/dev/full")
    message, _ = describe(caught.value)
    assert message.startswith("The disk is full") and "\n" not in message


def test_memory():
    message = message_of(lambda: np.ones(1 << 55, np.uint8))
    assert message.startswith("Out of memory") and "32.0 PiB" in message and "micro_batch_size" in message
