"""A job's `device` and `parallel` sections."""

from typing import Any

from libai.bench.train.values import choice, section, whole
from libai.errors import ConfigError
from libai.pipeline import schedule_names
from libai.utils.memory import available_memory

_RANK_BYTES = 256 << 20  # the least that a process with OneFlow takes
_PLATFORM = choice("cpu", "cuda", nvidia="cuda", gpu="cuda")


def read_device(key: str, value: Any) -> dict[str, Any]:
    given = (
        section(key, value, ("gpu_platform", "device_ids"))
        if isinstance(value, dict)
        else {"gpu_platform": value}
    )
    device = {"gpu_platform": _PLATFORM(key, given.get("gpu_platform", "cuda"))}
    ids = given.get("device_ids", [])
    if ids := ids if isinstance(ids, list) else str(ids).replace(",", " ").split():
        device["device_ids"] = list(dict.fromkeys(whole(0)(f"{key}.device_ids", each) for each in ids))
    return device


def read_parallel(key: str, value: Any) -> dict[str, Any]:
    given = section(key, value, ("dp", "tp", "sp", "pp"))

    def axis(name: str, *types: str) -> tuple[Any, str]:
        entry = given.get(name, {})
        entry = (
            section(f"{key}.{name}", entry, ("size", "type")) if isinstance(entry, dict) else {"size": entry}
        )
        return entry.get("size"), choice("default", *types)(
            f"{key}.{name}.type", entry.get("type", "default")
        )

    axes = dict(dp=axis("dp"), tp=axis("tp"), pp=axis("pp", *schedule_names()))
    dp, tp, pp = (1 if size is None else whole(1)(f"{key}.{name}", size) for name, (size, _) in axes.items())
    if (sp := axis("sp")[0]) is None or str(sp).lower() in ("true", "false"):
        sp = int(str(sp).lower() == "true")
    if (sp := whole(0)(f"{key}.sp", sp)) not in (0, 1, tp):
        raise ConfigError(f"{key}.sp is {sp}, but it uses the {tp} ranks of tp. Give 0 for off, or 1 for on.")
    if (ranks := dp * tp * pp) * _RANK_BYTES > available_memory():
        raise ConfigError(f"{key} asks for {ranks} ranks, and this host's memory will not hold that many.")
    return dict(dp=dp, tp=tp, sp=sp, pp=dict(size=pp, type=axes["pp"][1]))


def count_ranks(parallel: dict[str, Any] | None) -> int:
    return parallel["dp"] * parallel["tp"] * parallel["pp"]["size"] if parallel else 1
