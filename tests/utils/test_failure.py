import subprocess
import sys

import pytest

from libai.errors import ConfigError, Terminated
from libai.launch.ports import is_listening
from libai.utils.failure import describe
from tests.launch.watching import SCRIPT, Background, free_port, wait_until
from tests.ranks import launch_env


@pytest.mark.parametrize(
    "error, expected",
    [
        (ConfigError("bad key"), ("ConfigError: bad key", 1)),
        (Terminated("saved"), ("saved", 143)),
        (KeyboardInterrupt(), ("Interrupted.", 130)),
        (SystemExit("no data"), ("no data", 1)),
        (SystemExit(256), ("The script exited with status 256.", 1)),
    ],
)
def test_describe(error, expected):
    assert describe(error) == expected


def test_plain_python_shows_a_mistake_as_one_line():
    code = "from libai.utils.failure import *; install(); install(); print('kept'); raise LibaiError('no')"
    result = subprocess.run([sys.executable, "-c", code], env=launch_env(), capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (1, "kept\n", "LibaiError: no\n")


@pytest.mark.parametrize("case, code, text", [("exception", 1, "ZeroDivision"), ("exit_3", 3, "status 3")])
def test_a_rank_of_another_launcher_skips_the_exit_barrier(case, code, text):
    port = free_port()

    def rank(number):
        env = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LIBAI_LOOPBACK": 1}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        run = f"import libai.runtime, runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
        return Background([sys.executable, "-c", run, case], env)

    with rank(0):
        wait_until(lambda: is_listening(port))
        with rank(1) as failing:
            assert failing.finish() == code
            assert failing.output.count(text) == 1
