"""The result file and the three CSVs, with InfiniMetrics' names and units."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

import libai
from libai.bench.train.job import CONFIG, TRAIN_ARGS, Identity
from libai.bench.train.layout import count_ranks
from libai.config.text import write_text
from libai.utils.machine import checkout_state, cpu_info, package_versions

VERSION = 1
OK, BAD_CONFIG, INTERNAL, SYSTEM, GENERIC, TIMEOUT = 0, 1, 2, 4, 5, 6
_UNITS = {"throughput": "tokens/s/gpu", "loss": "", "ppl": None}


@dataclass
class Result:
    """What is known of a job so far. It can be written at any point."""

    identity: Identity
    job: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # from rank 0, once it has built the trainer
    rows: Sequence[Mapping[str, Any]] = ()  # of metrics.json

    @property
    def devices(self) -> int:
        return count_ranks(self.job.get("parallel"))

    def series(self) -> dict[str, dict[int, float]]:
        """Values by iteration, which counts from 1, without the warm-up."""
        rows = {
            row["iteration"] + 1: row
            for row in self.rows
            if row["iteration"] >= self.job["warmup_iterations"]
        }
        return {
            "throughput": {
                number: self._tokens_per_second(row) / self.devices for number, row in rows.items()
            },
            "loss": {number: row["total_loss"] for number, row in rows.items()},
            "ppl": {number: _exp(row["total_loss"]) for number, row in rows.items()},
        }

    def _tokens_per_second(self, row: Mapping[str, Any]) -> float:
        if "seq_len" not in self.job:  # a config's own data, whose tokens the trainer has counted
            return row["tokens_per_second"]
        return self.facts["train_args"]["gbs"] * self.job["seq_len"] / row["time"]

    def scalars(self) -> dict[str, tuple[float | None, str]]:
        last = self.rows[-1] if self.rows else {}
        found = {"peak_memory_usage": (last.get("peak_memory_gib"), "GB")}
        for part in "validation", "test":
            for row in self.rows:
                names = [
                    n for n in row if n.startswith(f"{part}/") and "loss" in n and not n.endswith("_PPL")
                ]
                if names:  # summed as in training; null is a loss that was not finite
                    losses = [row[name] for name in names]
                    found[f"{part}_loss"] = None if None in losses else sum(losses), ""
        return found

    def write(self, code: int, cause: str = "") -> None:
        metrics: list[dict[str, Any]] = []
        for name, points in self.series().items():
            path = self.identity.file(f"train_{name}.csv")
            write_text(path, "".join(f"{a},{b}\n" for a, b in [("iteration", name), *points.items()]))
            metrics.append(
                dict(name=f"train.{name}", type="timeseries", raw_data_url=str(path), unit=_UNITS[name])
            )
        for name, (value, unit) in self.scalars().items():
            metrics.append(dict(name=f"train.{name}", type="scalar", value=value, unit=unit))
        result = dict(
            run_id=self.identity.run_id,
            time=time.strftime("%Y-%m-%d %H:%M:%S"),
            testcase=self.identity.testcase,
            success=int(code != OK),
            environment=self._environment(),
            result_code=code,
            config=self._config(),
            metrics=metrics,
            resolved=self._resolved(),
            **({"error_msg": cause} if code else {}),
        )
        write_text(self.identity.file("result.json"), json.dumps(result, indent=2, allow_nan=False) + "\n")

    def _config(self) -> dict[str, Any]:
        config = {key: self.job.get(key) for key in CONFIG if key not in ("run_id", "testcase")}
        config.update(framework="libai", tokenizer=self.facts.get("tokenizer", config["tokenizer"]))
        given = {key: self.job[key] for key in TRAIN_ARGS if key in self.job}
        return {"command": self.command, **config, "train_args": given | self.facts.get("train_args", {})}

    def _environment(self) -> dict[str, Any]:
        gpu = self.facts.get("gpu")
        machine = dict(
            cpu_model=cpu_info("model name"),
            cpu_cores=len(os.sched_getaffinity(0)),
            memory_gb=round(psutil.virtual_memory().total / 2**30),
            accelerators=[dict(gpu, count=self.devices, driver=None, cuda=None, type="nvidia")]
            if gpu
            else [],
        )
        versions = package_versions("oneflow")
        framework = [dict(name=name, version=versions[name]) for name in ("libai", "oneflow", "python")]
        return dict(
            cluster_scale=1,
            topology=f"1x{self.devices}",
            cluster=[dict(machine=machine, framework=framework)],
        )

    def _resolved(self) -> dict[str, Any]:
        on_gpus = bool(self.facts.get("gpu"))
        return dict(
            version=VERSION,
            nodes=1,
            gpus_per_node=self.devices * on_gpus,
            device_used=self.devices,
            accelerator_type="nvidia" if on_gpus else "cpu",
            framework=dict(name="libai", version=libai.__version__),
            commit=(checkout_state() or {}).get("commit"),
            **self.facts.get("resolved", {}),
            notes=self.notes,
        )


def _exp(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf
