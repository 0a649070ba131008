import contextlib
import socket
import sys

import pytest

from tests.launch.watching import SCRIPT, Background, free_port, is_alive, wait_until
from tests.namespaces import two_hosts
from tests.ranks import launch_command
from tests.runs import GPT, TRAIN_NET, column


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def start(hosts, stack):
    """Starts a launcher on one of two hosts."""

    def on_host(number, *words, script=SCRIPT, nproc=1, cwd=None, **env):
        env = {"NODE": 2, "NODE_RANK": number, "ADDR": hosts[0].address} | env
        command = hosts[number].command(launch_command(nproc, script, *words))
        return stack.enter_context(Background(command, env, cwd))

    return on_host


@pytest.fixture
def start_here(stack):
    """Starts a launcher that meets the others on loopback."""
    port = free_port()

    def here(number, nproc=1, **env):
        env = {"NODE": 2, "NODE_RANK": number, "PORT": port} | env
        return stack.enter_context(Background(launch_command(nproc, SCRIPT, "loop"), env))

    here.port = port
    return here


def assert_all_end(runs, code, text):
    for run in runs:
        assert (run.finish(), run.output.count(text)) == (code, 1), run.output
        assert "Check failure" not in run.output


def test_four_ranks_reduce_across_hosts_that_start_in_reverse_order(start, tmp_path):
    second = start(1, "describe", nproc=2, cwd=tmp_path)
    second.wait_for("waiting up to 300 s")
    first = start(0, "describe", nproc=2, cwd=tmp_path)
    assert_all_end([first], 0, "rank 1 has sum 10")
    assert_all_end([second], 0, "rank 2 has sum 10")
    assert '"LOCAL_RANK": "1"' in (tmp_path / "rank3.json").read_text()


def test_a_cause_reaches_the_other_host(start):
    runs = [start(number, "exception") for number in range(2)]
    assert_all_end(runs, 1, "ZeroDivisionError")
    assert "Rank 1 on host 1 failed" in runs[0].output


def test_two_hosts_train_as_libai_train_does_on_one_rank(start, stack, tmp_path):
    short = "train.train_iter=4"
    command = [sys.executable, "-m", "libai.cli", "train", str(GPT), "1", short, "train.output_dir=one"]
    words = ["--config-file", GPT, short, "train.output_dir=two"]
    runs = [start(number, *words, script=TRAIN_NET, cwd=tmp_path) for number in range(2)]
    for run in [*runs, stack.enter_context(Background(command, cwd=tmp_path))]:
        assert run.finish() == 0, run.output
    assert len(column(tmp_path / "one")) == 4
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)


def test_hosts_with_different_configs_are_refused(start, tmp_path):
    words = ["--config-file", GPT, f"train.output_dir={tmp_path}"]
    runs = [start(number, *words, f"train.seed={number}", script=TRAIN_NET) for number in range(2)]
    assert_all_end(runs, 1, "train.seed is 0 and 1")


def test_a_dead_host_ends_the_other(start):
    first, second = start(0, "loop"), start(1, "loop")
    first.wait_for("ready")
    ranks = first.descendants() + second.descendants()
    second.process.kill()
    assert_all_end([first], 1, "Host 1 broke off its connection")
    wait_until(lambda: not any(map(is_alive, ranks)))


def test_a_cut_cable_ends_both_hosts(start, hosts):
    runs = [start(number, "loop", LIBAI_HOST_TIMEOUT=3) for number in range(2)]
    for run in runs:
        run.wait_for("ready")
    hosts[1].ip("link", "set", "cable", "down")
    assert_all_end(runs, 1, "has been silent for 3 s (LIBAI_HOST_TIMEOUT)")


def test_a_second_host_0_is_refused(start):
    assert_all_end([start(1, "loop", NODE_RANK=0)], 1, "is not an address of this host")


def test_a_run_survives_latecomers_and_sigterm_to_one_host_stops_all(start_here):
    runs = [start_here(0), start_here(1)]
    for run in runs:
        run.wait_for("ready")
    with socket.create_connection(("127.0.0.1", start_here.port)) as browser:
        browser.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert_all_end([start_here(1)], 1, "Two hosts have NODE_RANK=1")
    runs[1].process.terminate()
    assert_all_end(runs, 143, "Stopped at update 7.")
    assert "saved 0" in runs[0].output and "saved 1" in runs[1].output


def test_hosts_that_never_come_are_named(start_here):
    alone = start_here(1, LIBAI_JOIN_TIMEOUT=1, PORT=free_port())
    assert_all_end([start_here(0, NODE=3, LIBAI_JOIN_TIMEOUT=1)], 1, "No host with NODE_RANK 1, 2 came")
    assert_all_end([alone], 1, "Host 0 did not answer at 127.0.0.1:")


@pytest.mark.parametrize("change, text", [({"nproc": 2}, "N=2 NODE=2"), ({"NODE": 3}, "N=1 NODE=3")])
def test_hosts_that_disagree_are_refused(start_here, change, text):
    assert_all_end([start_here(0), start_here(1, **change)], 1, f"but host 1 has {text}")


def test_a_duplicate_node_rank_is_refused(start_here):
    assert_all_end([start_here(number, NODE=3) for number in (0, 1, 1)], 1, "Two hosts have NODE_RANK=1")
