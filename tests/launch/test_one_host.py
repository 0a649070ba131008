import ipaddress
import json
import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from libai.errors import ConfigError
from libai.launch import cores, launch, ports
from tests.launch.watching import PATIENCE, SCRIPT, Background, free_port, is_alive, wait_until
from tests.namespaces import two_hosts
from tests.ranks import ROOT, launch_command, launch_env, run_ranks


def cause(output):
    """All output but the script's own."""
    return "\n".join(line for line in output.splitlines() if not line.startswith(("rank ", "ready")))


def listeners(run):
    sockets = [s for process in run.descendants() for s in process.net_connections("inet")]
    addresses = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]


def test_ranks_get_their_place_arguments_cores_and_terminal(tmp_path):
    words = ["describe", "train.output_dir=输出/run #1", "", "--nproc", "it's"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # never answers, so ranks that used it would hang
        env = launch_env({"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": ""})
        env |= {"PORT": str(free_port()), "OMP_NUM_THREADS": ""}
        screen, terminal = pty.openpty()
        command = launch_command(2, SCRIPT, *words)
        subprocess.run(
            command, env=env, cwd=tmp_path, stdout=terminal, stderr=terminal, timeout=PATIENCE, check=True
        )
    shown = os.read(screen, 1 << 16).decode().splitlines()
    os.close(screen)
    os.close(terminal)
    ours = sorted(line for line in shown if line.startswith(("rank", "native")))
    assert ours == ["native line 0", "native line 1", "rank 0 has sum 3", "rank 1 has sum 3"]
    assert not [line for line in shown if "ibverbs" in line or "CUDA" in line]

    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for rank, facts in enumerate(ranks):
        place = [facts["env"][key] for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")]
        assert place == [str(rank), str(rank), "2", env["PORT"]]
        assert facts["env"]["OPENBLAS_NUM_THREADS"] == "1"
        assert 1 <= int(facts["env"]["OMP_NUM_THREADS"]) <= len(facts["cpus"])
        assert "describe 'train.output_dir=输出/run #1' '' --nproc" in facts["env"]["LIBAI_COMMAND"]
        assert (facts["argv"], facts["name"], facts["terminal"]) == (
            [str(SCRIPT), *words],
            "__main__",
            [1, 1],
        )
        assert {str(SCRIPT.parent), str(tmp_path), str(ROOT)} <= set(facts["path"])
    if len(os.sched_getaffinity(0)) > 1:
        assert sorted(ranks[0]["cpus"] + ranks[1]["cpus"]) == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    "case, code, expected",
    [
        ("exception", 1, "ZeroDivisionError: division by zero"),
        ("exit_3", 3, "Rank 1 failed:\nThe script exited with status 3."),
        ("exit_0", 1, "Rank 1 ended its script while other ranks still needed it"),
        ("vanish", 1, "Rank 1 ended its script while other ranks still needed it"),
        ("abort", 134, "Rank 1 died of signal 6"),
        ("kill", 137, "Rank 1 was killed by SIGKILL. The likely cause is the kernel's out-of-memory killer"),
        ("too_large", 134, "Rank 1 ran out of memory. This host has"),
        ("bad_flag", 1, "unrecognized arguments: --resum"),
    ],
)
def test_a_failure_ends_the_run_with_its_cause_once(case, code, expected):
    result = run_ranks(2, SCRIPT, case, env={"LIBAI_EXIT_TIMEOUT": 2}, check=False)
    assert (result.returncode, result.stdout.count(expected)) == (code, 1), result.stdout
    assert "Check failure" not in result.stdout and " lost" not in result.stdout
    assert result.stdout.count("Traceback") == (case == "exception")
    assert ('rank_script.py", line' in result.stdout) == (case in ("exception", "abort"))


def test_collective_calls_that_do_not_match_are_named_with_the_line():
    result = run_ranks(2, SCRIPT, "other_sizes", check=False)
    assert result.returncode and "another rank made different collective calls" in result.stdout, (
        result.stdout
    )
    assert 'rank_script.py", line' in result.stdout and "Check fail" not in result.stdout


def test_a_mistake_found_by_every_ranks_worker_is_one_plain_message():
    result = run_ranks(2, SCRIPT, "bad_row", check=False)
    assert result.returncode == 1
    assert cause(result.stdout).endswith(" failed:\nDataError: row 0 is empty.\nRemove it."), result.stdout
    assert result.stdout.count("row 0") == 1 and "Traceback" not in result.stdout


def test_a_rank_may_work_on_after_the_others_have_finished():
    assert "rank 0 is through" in run_ranks(2, SCRIPT, "slow_end", env={"LIBAI_EXIT_TIMEOUT": 4}).stdout


@pytest.mark.parametrize("number, code", [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_no_rank_or_worker_outlives_the_launcher(number, code):
    with Background(launch_command(2, SCRIPT, "stubborn_worker")) as run:
        run.wait_for("ready", 2)
        family = run.descendants()
        assert len(family) >= 4
        run.process.send_signal(number)
        assert run.finish() == code
        wait_until(lambda: not any(map(is_alive, family)))
        assert "Traceback" not in run.output
        assert run.output.count("Interrupted.") == (number == signal.SIGINT)


def test_ranks_listen_on_loopback_pause_on_ctrl_z_and_save_on_sigterm():
    with Background(launch_command(2, SCRIPT, "loop"), {"SAVE_SECONDS": 2.5}) as run:
        run.wait_for("ready", 2)
        assert list(map(str, listeners(run))) == ["127.0.0.1"] * 2

        run.process.send_signal(signal.SIGTSTP)
        family = [psutil.Process(run.process.pid), *run.descendants()]
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in family))
        run.process.send_signal(signal.SIGCONT)

        run.process.terminate()
        assert run.finish() == 143
        for text in ("saved 0", "saved 1", "Stopped at update 7."):
            assert run.output.count(text) == 1, run.output


def test_ranks_listen_on_loopback_without_ipv6_and_are_killed_after_the_grace_period():
    with two_hosts() as (host, _):
        switch = "f=/proc/sys/net/ipv6/conf/all/disable_ipv6; [ ! -e $f ] || echo 1 >$f"
        subprocess.run(host.command(["sh", "-c", switch]), check=True)
        env = {"SAVE_SECONDS": 600, "LIBAI_TERM_TIMEOUT": 1}
        with Background(host.command(launch_command(2, SCRIPT, "loop")), env) as run:
            run.wait_for("ready", 2)
            table = subprocess.check_output(host.command(["ss", "-Hltn"]), text=True)
            assert [row.split()[3].rpartition(":")[0] for row in table.splitlines()] == ["127.0.0.1"] * 2
            run.process.terminate()
            assert run.finish() == 143
            assert "had not stopped 1 s after SIGTERM (LIBAI_TERM_TIMEOUT)" in run.output


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = run_ranks(2, SCRIPT, "describe", env={"PORT": port}, check=False)
    assert result.returncode == 1
    assert f"PORT={port} cannot be used: Address already in use" in result.stdout


def test_a_reserved_port_is_kept_from_other_launchers():
    with ports.reserved("127.0.0.1", 0) as port:
        assert not ports.is_listening(port)
        with pytest.raises(ConfigError, match=f"PORT={port}"), ports.reserved("127.0.0.1", port):
            pass


@pytest.mark.parametrize(
    "nproc, env, expected",
    [
        ("0", {}, "N='0'"),
        ("two", {}, "N='two'"),
        ("1", {"NODE": "0"}, "NODE='0'"),
        ("1", {"NODE": "2", "NODE_RANK": "2"}, "from 0 to 1"),
        ("1", {"NODE_RANK": "1"}, "among NODE=1"),
        ("1", {"PORT": "70000"}, "from 1 to 65535"),
        ("1", {"NODE": "2", "ADDR": "127.0.0.1:29500"}, "without a port"),
        ("1", {"LIBAI_JOIN_TIMEOUT": "5m"}, "LIBAI_JOIN_TIMEOUT='5m'"),
        ("1", {"LIBAI_STALL_TIMEOUT": "0"}, "LIBAI_STALL_TIMEOUT='0'"),
    ],
)
def test_bad_settings_are_refused(nproc, env, expected, monkeypatch, capsys):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert launch(str(SCRIPT), [], nproc, "") == 1
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("heals, starts", [(True, 2), (False, 1)])
def test_a_launch_that_must_not_heal_ignores_the_restarts(heals, starts, tmp_path, monkeypatch):
    monkeypatch.setenv("LIBAI_MAX_RESTARTS", "1")
    (script := tmp_path / "dies.py").write_text(
        "import os, sys\nos.write(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), b'x')\nos.kill(os.getpid(), 9)"
    )
    (marks := tmp_path / "marks").touch()
    assert launch(str(script), [str(marks)], 1, "", heals=heals) == 137
    assert marks.read_text() == "x" * starts


def test_a_missing_script_is_named(capsys):
    assert launch("tools/trian_net.py", [], 1, "") == 1
    assert "'tools/trian_net.py' is not a file" in capsys.readouterr().err


def test_cores_are_shared_evenly_or_not_at_all():
    assert cores.share([0, 4, 1, 5, 2], 2) == [[0, 4], [1, 5, 2]]
    assert cores.share([0, 1], 3) == [[0, 1]] * 3


def test_ranks_are_not_pinned_to_fewer_cores_than_the_threads_asked_for(monkeypatch):
    cpus = os.sched_getaffinity(0)
    monkeypatch.setenv("OMP_NUM_THREADS", str(len(cpus)))
    threads, shares = cores.allot(2)
    assert (threads, list(map(set, shares))) == (str(len(cpus)), [cpus, cpus])


def test_the_launcher_and_the_command_import_no_oneflow():
    code = "import sys, libai.launch, libai.cli.train; sys.exit('oneflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=launch_env()).returncode == 0
