import json
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from libai.checkpoint import Checkpointer, PeriodicCheckpointer, claim, outcome
from libai.checkpoint.store import open_store
from libai.errors import CheckpointError
from libai.runtime import flow, nn
from tests.checkpoint.states import assert_equal, network
from tests.logs import logged
from tests.ranks import launch_env, run_ranks


class Flaky(MemoryFileSystem):
    """A store that cannot rename, and whose operations each fail `failures` times before one works."""

    protocol = "flaky"
    cachable = False

    def __init__(self, failures=0, only="", **options):
        super().__init__()
        self.failures, self.only, self.calls, self.options = failures, only, 0, options

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.partition("?")[0].split("://")[-1].split("@")[-1])

    def stumble(self, path):
        if self.only in path:
            self.calls += 1
            if self.calls % (self.failures + 1):
                raise ConnectionResetError(f"reset by peer, sent {self.options}")

    def open(self, path, *args, **kwargs):
        self.stumble(path)
        return super().open(path, *args, **kwargs)

    def cat_file(self, path, *args, **kwargs):
        if self.failures < 3:
            self.stumble(path)
        return super().cat_file(path, *args, **kwargs)

    def mv(self, *args, **kwargs):
        raise AssertionError("renamed")

    cp_file = mv


fsspec.register_implementation("flaky", Flaky, clobber=True)


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(outcome, "RETRY_PAUSES", (0,) * len(outcome.RETRY_PAUSES))
    monkeypatch.setattr(claim, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})  # one reader, so failures take turns


@pytest.mark.parametrize("options", [{}, dict(consolidated=True), dict(background=True)])
def test_passing_failures_are_retried(tmp_path, options):
    url = f"flaky://{tmp_path}"
    checkpointer = Checkpointer(network(0), url, storage_options=dict(failures=2), **options)
    periodic = PeriodicCheckpointer(checkpointer, 1, 3, max_to_keep=1)
    for iteration in range(3):
        periodic.step(iteration)
    resumed = Checkpointer(network(1), url, storage_options=dict(failures=2))
    assert resumed.resume_or_load("")["iter"] == 3
    assert_equal(resumed.model, network(0))
    assert set(open_store(url).list()) == {"model_0000002", "model_final", "last_checkpoint", claim.CLAIM}


def test_retries_are_bounded_and_errors_hold_no_credentials(tmp_path):
    options = dict(failures=99, only=".safetensors", client=dict(secret_key="s3cr3t"), echo="hunter2")
    checkpointer = Checkpointer(network(0), f"flaky://me:hunter2@host{tmp_path}", storage_options=options)
    with (
        logged() as log,
        pytest.raises(
            CheckpointError, match=f"Cannot write flaky://host{tmp_path}/a/.*after 4 attempts"
        ) as e,
    ):
        checkpointer.save("a")
    assert "reset by peer" in str(e.value) and sum("Trying again" in line for line in log) == 3
    assert not any(secret in str(e.value) + "".join(log) for secret in ("s3cr3t", "hunter2"))
    assert not checkpointer.has_checkpoint()


class HttpError(Exception):
    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    "error, attempts", [(OSError("Forbidden: b/run\nno access"), 1), (HttpError(401), 1), (HttpError(503), 4)]
)
def test_a_refusal_as_gcsfs_raises_it_is_not_retried(tmp_path, monkeypatch, error, attempts):
    calls = []

    def refuse(*args, **kwargs):
        calls.append(args)
        raise error

    monkeypatch.setattr(Flaky, "ls", refuse)
    with pytest.raises(CheckpointError, match="Cannot list"):
        open_store(f"flaky://{tmp_path}").list()
    assert len(calls) == attempts


def test_an_unknown_protocol_is_named():
    with pytest.raises(CheckpointError, match="Cannot open s4://bucket/run: .*not known"):
        Checkpointer(network(0), "s4://bucket/run")


def test_a_fresh_run_is_kept_out_of_a_used_folder(tmp_path):
    checkpointer = Checkpointer(network(0), f"file://{tmp_path}")
    checkpointer.claim(resume=False)
    checkpointer.save("model_best")
    with pytest.raises(CheckpointError, match="already holds checkpoints, such as model_best. Pass --resume"):
        Checkpointer(network(0), tmp_path).claim(resume=False)
    Checkpointer(network(0), tmp_path).claim(resume=True)


HOLDER = """
import json, sys
from libai.checkpoint.claim import claim
from libai.checkpoint.store import open_store
held = claim(open_store(sys.argv[1], json.loads(sys.argv[2])))
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("remote", [False, True])
def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(request, tmp_path, remote):
    url, options = (
        ("s3://runs/held", request.getfixturevalue("s3_options")) if remote else (str(tmp_path), {})
    )
    checkpointer = Checkpointer(network(0), url, storage_options=options)
    command = [sys.executable, "-c", HOLDER, url, json.dumps(options)]
    with subprocess.Popen(command, env=launch_env(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"holding\n"
        with pytest.raises(CheckpointError, match=f"Another live run.* in {url}"):
            checkpointer.save("a")
        other.kill()
    checkpointer.save("a")
    assert checkpointer.has_checkpoint()


def test_another_hosts_lease_holds_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.3)
    url = f"memory://{tmp_path}"
    with monkeypatch.context() as patch:
        patch.setattr(claim, "_process_table", lambda: "another host's")
        other = claim.Lease(open_store(url))
    checkpointer = Checkpointer(network(0), url)
    with pytest.raises(CheckpointError, match="Another live run"):
        checkpointer.claim(resume=True)
    del other
    checkpointer.save("a")

    # A run that loses its lease, say after a long network failure, commits nothing more.
    monkeypatch.setattr(claim, "BEAT_SECONDS", 60)
    time.sleep(0.5)
    open_store(url).publish(claim.CLAIM, b'{"token": "other", "host": "elsewhere"}')
    with pytest.raises(CheckpointError, match="Another live run on elsewhere"):
        checkpointer.save("b")
    assert checkpointer.get_checkpoint_file() == f"{url}/a"


def test_s3_holds_every_form_and_survives_damage(s3_options):
    url, s3 = "s3://runs/some run", fsspec.filesystem("s3", use_listings_cache=False, **s3_options)
    run_ranks(2, Path(__file__).with_name("on_s3.py"), url, json.dumps(s3_options))
    files = [path.removeprefix("runs/some run/") for path in s3.find(url)]
    assert len(files) == 2 + 2 + 3 + 2 + 3 and not any(file.startswith("model_0000000") for file in files)
    assert not any(s3_options["secret"].encode() in s3.cat_file(f"{url}/{file}") for file in files)

    model = nn.Module()
    model.weight = nn.Parameter(flow.zeros(6, 8))
    checkpointer = Checkpointer(model, url, storage_options=s3_options)
    for iteration in 4, 3, 2, 1:
        assert checkpointer.resume_or_load("")["iteration"] == iteration
        np.testing.assert_array_equal(model.weight.numpy().ravel(), np.arange(48) + iteration)
        path = s3.glob(f"{url}/model_{iteration:07d}/*.safetensors")[-1]
        s3.pipe_file(path, s3.cat_file(path)[:-1] + b"?" * (iteration % 2))
    with pytest.raises(CheckpointError, match="Every checkpoint in s3://runs/some run is damaged"):
        checkpointer.resume_or_load("")


def test_s3_takes_a_file_in_several_parts(s3_options):
    def model(seed):
        flow.manual_seed(seed)
        return nn.Linear(2048, 1536)

    options = dict(s3_options, default_block_size=5 << 20)
    Checkpointer(model(0), "s3://runs/parts", storage_options=options, chunk_bytes=3 << 20).save("a")
    loaded = Checkpointer(model(1), storage_options=options)
    loaded.load("s3://runs/parts/a")
    assert_equal(loaded.model, model(0))


def test_s3_refusals_name_the_url(s3_options):
    wrong = Checkpointer(network(0), "s3://runs/x", storage_options=dict(s3_options, secret="mistyped"))
    with pytest.raises(CheckpointError, match="Cannot read s3://runs/x.*PermissionError") as error:
        wrong.save("a")
    assert "mistyped" not in str(error.value)
