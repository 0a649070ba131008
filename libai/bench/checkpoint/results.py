"""results.csv, with the column names and definitions of gcsfs's checkpoint benchmark."""

import csv
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from libai.bench.checkpoint.cases import MODEL_ID, STRATEGIES, Case
from libai.utils.machine import checkout_state, cpu_info, package_versions

_FIRST = ["benchmark_case_id", "benchmark_group"]
_PERCENTILES = (50, 90, 95, 99)
_LAST = [
    f"round_duration_{name}_seconds" for name in ("min", "max", "mean", "p50", "stddev", "p90", "p95", "p99")
]


def environment(storage: str, bucket: str, cases: Sequence[Case]) -> dict[str, Any]:
    """The columns that all rows of a run share."""
    packages = package_versions("oneflow", "numpy", "xxhash", "fsspec", "s3fs", "gcsfs")
    return dict(
        benchmark_group="checkpointing/libai",
        workload_family="checkpointing",
        workload_implementation="libai",
        config_sweep_axes_requested=" ".join(dict.fromkeys(case.axis for case in cases)),
        distributed_backend="oneflow",
        compute_accelerator_type="cpu",
        machine_type=cpu_info("model name"),
        benchmark_source_commit_sha=(checkout_state() or {}).get("commit", ""),
        requirements_override="",
        requirements_resolved=json.dumps(packages),
        gcs_bucket_name=bucket,
        bucket_type=storage,
        host_vcpu_count=os.cpu_count(),
    )


def measurements(case: Case, size: int, rounds: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """The columns of one case, from its checkpoint's size and its rounds."""
    durations = [one["end"] - one["start"] for one in rounds]

    def rates(amounts: Sequence[float]) -> list[float]:
        return [a / d for a, d in zip(amounts, durations, strict=True)] if min(durations) > 0 else [0.0]

    # gcsfs counts a single file once for each rank that loads from it.
    readers = case.layout.world_size if case.reads and STRATEGIES[case.strategy].consolidated else 1
    throughput = f"checkpoint_{'read' if case.reads else 'write'}_throughput_mean_bytes_per_second"
    row = {
        throughput: statistics.fmean(rates([size * readers] * len(rounds))),
        "checkpoint_physical_size_bytes": size,
        "checkpoint_strategy": case.strategy,
        "model_id": MODEL_ID + case.sizes.suffix,
        "workload_scenario": case.scenario,
        "config_sweep_axis": case.axis,
        "measurement_round_count": len(rounds),
        "measurement_window_start_unix_seconds": int(rounds[0]["start"]),
        "measurement_window_end_unix_seconds": int(rounds[-1]["end"]),
        "cpu_usage_peak_cores": max(rates([one["cpu_seconds"] for one in rounds])),
        "memory_usage_peak_bytes": max(one["memory"] for one in rounds),
    }
    for prefix, layout in ("", case.layout), ("setup_", case.setup):
        row |= {
            prefix + key: value for key, value in dict(vars(layout), world_size=layout.world_size).items()
        }
    for direction in "received", "sent":
        row[f"network_{direction}_bytes"] = total = sum(one[direction] for one in rounds)
        row[f"network_{direction}_mean_bytes_per_sec"] = total / sum(durations) if total else 0.0
    spread = statistics.stdev(durations) if len(durations) > 1 else 0.0
    summary = dict(min=min(durations), max=max(durations), mean=statistics.fmean(durations), stddev=spread)
    summary |= {f"p{percent}": float(np.percentile(durations, percent)) for percent in _PERCENTILES}
    return row | {f"round_duration_{name}_seconds": value for name, value in summary.items()}


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    middle = sorted({column for row in rows for column in row} - {*_FIRST, *_LAST})
    with path.with_suffix(".partial").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*_FIRST, *middle, *_LAST])
        writer.writeheader()
        writer.writerows(rows)
    path.with_suffix(".partial").replace(path)
