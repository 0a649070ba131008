"""Run our trainer or a PyTorch peer on chosen cores, and print tables."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from benchmarks.turns import pipes

HERE = Path(__file__).resolve().parent


def _start(
    command: Sequence[object], cores: int | None, output: IO, env: dict | None = None
) -> subprocess.Popen:
    # These two pin an old OpenBLAS kernel on some machines, and would slow either side.
    own = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    own.update({"PYTHONPATH": str(HERE.parent), **(env or {})})
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    pinned = ["taskset", "-c", ",".join(map(str, allowed)), *map(str, command)]
    return subprocess.Popen(pinned, env=own, cwd=HERE.parent, stdout=output)


def _finish(process: subprocess.Popen, output: IO) -> str:
    process.wait()
    output.seek(0)
    if process.returncode:
        sys.exit(f"{process.args} failed:\n{output.read()}")
    return output.read()


def run(command: Sequence[object], cores: int | None = None, env: dict | None = None) -> str:
    with tempfile.TemporaryFile("w+") as output:
        return _finish(_start(command, cores, output, env), output)


class Stepper(contextlib.ExitStack):
    """The other end of each rank's `Turns`. `command(folder)` starts the ranks."""

    def __init__(
        self, command: Callable[[str], Sequence[object]], cores: int, ranks: int, env: dict | None = None
    ) -> None:
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._output = self.enter_context(open(f"{folder}/output", "w+"))  # noqa: SIM115
        self._ends = []
        for paths in (pipes(folder, rank) for rank in range(ranks)):
            for path in paths:
                os.mkfifo(path)
            # Opened for both directions, so that opening does not wait for a rank that may never come.
            self._ends.append([self.enter_context(open(path, "r+b", buffering=0)) for path in paths])  # noqa: SIM115
        self._process = _start(command(folder), cores, self._output, env)
        self.callback(self._end)
        self._read()

    def turn(self, word: str) -> dict[str, float]:
        """The slowest rank's seconds, and the fullest one's memory."""
        for turns, _ in self._ends:
            turns.write(f"{word}\n".encode())
        return self._read()

    def _read(self) -> dict[str, float]:
        readings = []
        for _, pipe in self._ends:
            while not select.select([pipe], [], [], 1)[0]:
                if self._process.poll() is not None:
                    sys.exit(f"{self._process.args} ended early:\n{_finish(self._process, self._output)}")
            readings.append(json.loads(pipe.readline()))
        return {key: max(reading[key] for reading in readings) for key in readings[0]}

    def _end(self) -> None:
        for turns, _ in self._ends:
            turns.write(b"\n")
        self._process.wait()


def sizes(layers: int, width: int, heads: int, length: int, vocabulary: int) -> str:
    return (
        f"model.cfg={{hidden_layers:{layers},hidden_size:{width},ffn_hidden_size:{4 * width},"
        f"num_attention_heads:{heads},max_seq_length:{length},vocab_size:{vocabulary}}}"
    )


def ours(ranks: int, *options: str, cores: int | None = None) -> list[dict]:
    """Each rank's readings from `measured_rank.py`, with the trace's events on rank 0's if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "measured_rank.py"
        run([*launch, "--config-file", HERE / "gpt.py", f"train.output_dir={folder}", *options], cores)
        readings = json.loads(Path(folder, "measured.json").read_text())
        if (trace := Path(folder, "trace.json")).exists():
            readings[0]["trace"] = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    return readings


def alternating(
    ranks: int, rounds: int, settings: dict[str, list[str]], cores: int, config: Path = HERE / "gpt.py"
) -> dict[str, list[float]]:
    """The seconds of each update of each setting, from `alternating_rank.py`."""
    with tempfile.TemporaryDirectory() as folder:
        launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "alternating_rank.py"
        output = run([*launch, config, folder, rounds, json.dumps(settings)], cores)
    return json.loads(output.splitlines()[-1])


def peer(python: str, script: str, *arguments: object, cores: int | None = None) -> list[float]:
    """The seconds of each step of a script in peers/."""
    return json.loads(run([python, HERE / "peers" / script, *arguments], cores).splitlines()[-1])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
