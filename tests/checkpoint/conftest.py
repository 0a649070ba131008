import contextlib
import gc
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

_PARTS = "master", "volume", "filer", "s3"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@pytest.fixture(scope="module")
def s3_options(tmp_path_factory):
    """Storage options for a SeaweedFS server on loopback, which has the empty bucket `runs`."""
    if (weed := shutil.which("weed")) is None:
        pytest.skip("needs SeaweedFS's `weed` on PATH: micromamba install -c conda-forge seaweedfs")
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    folder = tmp_path_factory.mktemp("s3")
    key, secret = "test-key", "test-secret-7f3a"
    identity = dict(name="test", credentials=[dict(accessKey=key, secretKey=secret)], actions=["Admin"])
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=32"]
    command += ["-volume.minFreeSpace=0", "-master.peers=none"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    options = dict(key=key, secret=secret, endpoint_url=endpoint, client_kwargs=dict(region_name="us-east-1"))
    with open(folder / "log", "w") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        environment = dict(PATH=os.environ["PATH"], HOME=str(folder))
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while ports["s3.port"] not in (address.port for address in listening(server.pid)):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
            assert {address.ip for address in listening(server.pid)} == {"127.0.0.1"}
            s3fs.S3FileSystem(**options).mkdir("runs")
            yield options
        finally:
            gc.collect()  # a lease that lived on would go on calling the server, and log that it is gone
            server.kill()
            server.wait()
            for part in _PARTS:  # no flag puts these elsewhere
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[part + '.port.grpc']}.sock").unlink(missing_ok=True)


def listening(pid):
    return [c.laddr for c in psutil.Process(pid).net_connections("tcp") if c.status == psutil.CONN_LISTEN]
