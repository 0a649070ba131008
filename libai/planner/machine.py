"""The machine file: the few figures of a host that the planner's estimates rest on."""

import json
import math
import os
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path

from libai.config.shipped import find_file
from libai.engine.plan import Cluster
from libai.errors import ConfigError
from libai.native.gpus import Card, Gpus
from libai.utils.json_files import read_object

VERSION = 1
GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Machine:
    """docs/planning.md describes the fields. A device is a GPU, or one core of a CPU."""

    name: str
    device: str
    devices_per_host: int
    memory_gib: float  # of one GPU, or of a whole CPU host
    process_gib: float
    tflops: float
    tf32_tflops: float | None = None
    half_tflops: float | None = None
    matmul_efficiency: float
    memory_gb_per_s: float
    link_gb_per_s: float
    network_gb_per_s: float | None = None  # None means that there is one host
    link_efficiency: float
    latency_us: float
    op_us: float

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    def hosts_for(self, ranks: int) -> int:
        if self.network_gb_per_s is None:
            if self.is_gpu and ranks > self.devices_per_host:
                raise ConfigError(
                    f"{ranks} ranks need a GPU each, and the machine is one host with {self.devices_per_host}. "
                    "For several hosts, give network_gb_per_s in the machine file."
                )
            return 1
        hosts = math.ceil(ranks / self.devices_per_host)
        if ranks % hosts:
            raise ConfigError(
                f"{ranks} ranks do not divide among {hosts} hosts of {self.devices_per_host} devices. "
                f"Plan for {hosts * self.devices_per_host} or {(hosts - 1) * self.devices_per_host}."
            )
        return hosts

    def ranks_per_host(self, ranks: int) -> int:
        return ranks // self.hosts_for(ranks)

    def bytes_per_rank(self, ranks: int) -> float:
        return self.memory_gib * GIB / (1 if self.is_gpu else self.ranks_per_host(ranks))

    def devices_per_rank(self, ranks: int) -> float:
        share = 1 if self.is_gpu else self.devices_per_host / self.ranks_per_host(ranks)
        return share if share < 1 else math.floor(share)  # the launcher gives each rank whole cores

    def cluster(self, ranks: int) -> Cluster:
        card = Card(self.name, (8, 0), int(self.memory_gib * GIB))
        gpus = Gpus((card,), "") if self.is_gpu else Gpus(obstacle="the machine has no GPU")
        return Cluster(ranks, self.hosts_for(ranks), gpus)


def read_machine(name_or_file: str) -> Machine:
    """A file, or the name of one in configs/machines."""
    path = (
        name_or_file
        if os.path.isfile(name_or_file)
        else find_file(f"{name_or_file.lower()}.json", "machines")
    )
    if not os.path.isfile(path):
        raise ConfigError(f"--machine {name_or_file} is neither a file nor the shipped machine, a100.")
    given = read_object(path, ConfigError, typed=True)
    for key in "version", "devices_per_host":  # JSON has one kind of number, and some programs write 8 as 8.0
        if isinstance(given.get(key), float) and given[key].is_integer():
            given[key] = int(given[key])
    if type(version := given.pop("version", None)) is not int:
        raise ConfigError(f'{path} must have "version": {VERSION}, as a number without quotes.')
    if version != VERSION:
        raise ConfigError(
            f"{path} has version {version!r}, and this LiBai reads machine files of version {VERSION}."
        )
    known = {each.name: each.default is MISSING for each in fields(Machine)}
    if unknown := [key for key in given if key not in known]:
        raise ConfigError(f"{path} has the unknown key {unknown[0]!r}. The keys are {', '.join(known)}.")
    for key, required in known.items():
        if given.get(key) is None and required:
            raise ConfigError(f"{path} lacks {key}.")
        if given.get(key) is not None and (wanted := _unmet(key, given[key])):
            raise ConfigError(f"In {path}, {key} must be {wanted}, not {given[key]!r:.40}.")
    return Machine(**given)


def _unmet(key: str, value: object) -> str:
    """What `value` should be, if it is not."""
    if key == "name":
        return "" if isinstance(value, str) else "a string"
    if key == "device":
        return "" if value in ("cpu", "cuda") else '"cpu" or "cuda"'
    if key == "devices_per_host":
        return "" if type(value) is int and value > 0 else "a whole number of at least 1"
    is_positive = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    if key.endswith("efficiency"):
        return "" if is_positive and value <= 1 else "a number above 0 and at most 1"  # type: ignore[operator]
    return "" if is_positive else "a number above 0"


def write_machine(machine: Machine, path: str) -> None:
    try:
        Path(path).write_text(json.dumps({"version": VERSION, **asdict(machine)}, indent=2) + "\n", "utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write the machine file {path}: {error.strerror}.") from None
