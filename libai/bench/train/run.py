"""One job from start to end. However it ends, it leaves a result that says how."""

import json
import os
import re
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from libai.bench.train import results
from libai.bench.train.job import as_json, identify, read_job_file, read_settings
from libai.bench.train.progress import Deadline
from libai.bench.train.results import Result
from libai.config.text import write_text
from libai.errors import ConfigError
from libai.utils.logger import setup_logger

_MISTAKE = re.compile(r"^(Config|ConfigImport|Data|Model|Hub)Error: ", re.M)


def run_job(source: str, supervise: Callable[..., tuple[str, int]]) -> int:
    """Returns the exit code. `supervise` is the launcher's."""
    content, base = read_job_file(source)
    result = Result(identity := identify(content))
    write_text(log := identity.file("train.log"), "")
    logger = setup_logger(log).getChild("bench")
    try:
        result.job, result.notes = read_settings(content, base)
    except ConfigError as error:
        message, code, kind = f"ConfigError: {error}", 1, results.BAD_CONFIG
    else:
        # With the job inside it, the command outlasts any change to the file.
        words = [
            "env",
            "-C",
            os.getcwd(),
            sys.executable,
            "-m",
            "libai.cli",
            "bench",
            "train",
            as_json(result.job),
        ]
        result.command = shlex.join(words)
        result.write(results.SYSTEM, "The job is still running, or the benchmark itself was killed.")
        for note in result.notes:
            logger.warning(note)
        message, code, kind = _train(result, supervise)

    asked, used = result.job.get("precision"), result.facts.get("resolved", {}).get("precision")
    if asked and used and asked != used:
        result.notes.append(f"precision is {asked}, which this device does not offer. The run used {used}.")
        logger.warning(result.notes[-1])
    result.write(kind, message)
    if rates := result.series()["throughput"].values():
        logger.info("Median of %d iterations: %.0f tokens/s per device", len(rates), statistics.median(rates))
    logger.info("The result is in %s", identity.file("result.json"))
    if code:
        _append(log, f"{message}\n".encode(errors="backslashreplace"))
        print(message, file=sys.stderr)
    return code


def _train(result: Result, supervise: Callable[..., tuple[str, int]]) -> tuple[str, int, int]:
    """Run the ranks, and add what they have recorded to `result`. Returns the cause, exit code and result code."""
    job, folder = result.job, result.identity.run_folder
    if job.get("device", {}).get("gpu_platform") == "cuda" and "device_ids" in job["device"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, job["device"]["device_ids"]))
    with tempfile.TemporaryDirectory() as name:
        shared = Path(name)
        write_text(shared / "job.json", json.dumps(job))
        deadline = Deadline(shared / "deadline.json", job)
        arguments = [name, str(folder)]
        message, code = supervise(
            "libai.bench.train.ranks:main", arguments, result.devices, result.command, deadline.check
        )
        if (shared / "started").exists() and (folder / "log.txt").exists():
            _append(result.identity.file("train.log"), (folder / "log.txt").read_bytes())
        if (shared / "facts.json").exists():
            result.facts = json.loads((shared / "facts.json").read_text())
            *lines, _ = (folder / "metrics.json").read_text().split("\n")  # a kill may have torn the last
            result.rows = [row for row in map(json.loads, lines) if "total_loss" in row]
    if not code:
        return "", 0, results.OK
    if deadline.missed or _MISTAKE.search(message):
        return message, code, results.TIMEOUT if deadline.missed else results.BAD_CONFIG
    return (
        message,
        code,
        results.SYSTEM if code > 128 else results.INTERNAL if "Traceback" in message else results.GENERIC,
    )


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
