"""Runs each case on ranks of its own, so that one case's failure or memory does not reach the next."""

import contextlib
import json
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fsspec

from libai.bench.checkpoint import results
from libai.bench.checkpoint.cases import STRATEGIES, Case, Layout
from libai.errors import CheckpointError, ConfigError, LibaiError
from libai.utils.failure import INTERRUPTED, TERMINATED
from libai.utils.memory import available_memory

_RANK_BYTES = 512 << 20  # OneFlow itself, and the buffers of a save or load


def refuse_if_too_large(case: Case, disk: Path | None) -> None:
    state, ranks = case.sizes.state_bytes, max(case.layout.world_size, case.setup.world_size)
    copies = 1 if STRATEGIES[case.strategy].split else ranks
    limits = {"memory": (copies * state + ranks * _RANK_BYTES, available_memory())}
    if disk is not None:
        limits[f"disk space in {disk}"] = state, shutil.disk_usage(disk).free
    for resource, (needed, free) in limits.items():
        if needed > free:
            raise ConfigError(
                f"It needs about {needed / 2**30:.1f} GiB of {resource}, and {free / 2**30:.1f} GiB are "
                "free. Lower num_layers or hidden_size."
            )


class Benchmark:
    def __init__(
        self,
        launch: Callable[..., int],
        output_dir: Path,
        checkpoint_dir: str | None,
        storage_options: dict[str, Any],
    ) -> None:
        self._start_ranks = launch
        self._csv, self._options = output_dir / "results.csv", storage_options
        self._location = (checkpoint_dir or str(output_dir)).rstrip("/")
        remote = "://" in self._location and not self._location.startswith("file://")
        self._storage = self._location.partition("://")[0] if remote else "local"
        if storage_options and not remote:
            raise ConfigError("common.storage_options is for a URL. Pass one with --checkpoint-dir.")
        try:
            self._fs, self._root = fsspec.url_to_fs(
                self._location, use_listings_cache=False, **storage_options
            )
            self._disk = None if remote else Path(self._root)
            for folder in filter(None, (output_dir, self._disk)):
                folder.mkdir(parents=True, exist_ok=True)
            results.write_csv(self._csv, [])
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(f"Cannot use the benchmark's folders: {error}") from None

    def run(self, cases: Sequence[Case]) -> int:
        """Returns the exit code. The file is rewritten after each case."""
        bucket = self._root.partition("/")[0] if self._disk is None else ""
        shared, rows = results.environment(self._storage, bucket, cases), []
        for number, case in enumerate(cases, 1):
            name = case.id(self._storage)
            print(f"[{number}/{len(cases)}] {name}", flush=True)
            try:
                row = self._measure(case)
            except LibaiError as error:
                print(f"  {name} has no row. {error}", file=sys.stderr, flush=True)
                continue
            rows.append({"benchmark_case_id": name, **shared, **row})
            results.write_csv(self._csv, rows)
            size, seconds = row["checkpoint_physical_size_bytes"] / 2**20, row["round_duration_mean_seconds"]
            print(f"  {size:.0f} MiB in {seconds:.2f} s", flush=True)
        print(f"{len(rows)} of {len(cases)} cases are in {self._csv}")
        return int(len(rows) < len(cases))

    def _measure(self, case: Case) -> dict[str, Any]:
        refuse_if_too_large(case, self._disk)
        scratch = f"scratch-{secrets.token_hex(4)}"
        try:
            if case.reads:
                self._launch(case, case.setup, scratch, reads=False, rounds=1)
            rounds = self._launch(case, case.layout, scratch, case.reads, case.rounds)
            return results.measurements(case, self._fs.du(f"{self._root}/{scratch}/checkpoint"), rounds)
        finally:
            with contextlib.suppress(Exception):  # if the store is out of reach, the ranks have said so
                self._fs.rm(f"{self._root}/{scratch}", recursive=True)

    def _launch(self, case: Case, layout: Layout, scratch: str, reads: bool, rounds: int) -> list[dict]:
        job = dict(strategy=case.strategy, sizes=vars(case.sizes), layout=vars(layout), reads=reads)
        job |= dict(
            rounds=rounds, folder=f"{self._disk or self._location}/{scratch}", storage_options=self._options
        )
        with tempfile.TemporaryDirectory() as private:  # only this user can read the credentials in it
            (path := Path(private, "job.json")).write_text(json.dumps(job))
            code = self._start_ranks(
                "libai.bench.checkpoint.ranks:main", [str(path)], layout.world_size, "libai bench"
            )
            if code in (INTERRUPTED, TERMINATED):
                raise SystemExit(code)
            if code:
                raise CheckpointError(f"Its ranks failed with exit code {code}.")
            return json.loads(path.with_name("rounds.json").read_text())
