"""Run our trainer or a PyTorch peer on chosen cores, and print tables."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent


def run(command: Sequence[object], cores: int | None = None) -> str:
    # These two pin an old OpenBLAS kernel on some machines, and would slow either side.
    env = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    pinned = ["taskset", "-c", ",".join(map(str, allowed)), *map(str, command)]
    done = subprocess.run(pinned, env=env, cwd=HERE.parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(pinned)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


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
    ranks: int, rounds: int, settings: dict[str, list[str]], cores: int
) -> dict[str, list[float]]:
    """The seconds of each update of each setting, from `alternating_rank.py`."""
    with tempfile.TemporaryDirectory() as folder:
        launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "alternating_rank.py"
        return json.loads(run([*launch, folder, rounds, json.dumps(settings)], cores).splitlines()[-1])


def peer(python: str, script: str, *arguments: object, cores: int | None = None) -> list[float]:
    """The seconds of each step of a script in peers/."""
    return json.loads(run([python, HERE / "peers" / script, *arguments], cores).splitlines()[-1])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
