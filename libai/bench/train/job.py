"""A job: its settings by name, checked before any rank starts, with absolute paths."""

import json
import os
import random
import re
import shlex
import string
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libai.bench.train import values
from libai.bench.train.layout import count_ranks, read_device, read_parallel
from libai.bench.train.values import choice, number, text, whole
from libai.config.shipped import find_file
from libai.config.text import read_text
from libai.errors import ConfigError

MODELS = ("gpt", "bert", "llama", "t5")
DATASETS = ("train_dataset", "validation_dataset", "test_dataset")
SIZES = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "ffn_hidden_size",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
MOCK, BYTES = "mock", "byte"
STARTUP_TIMEOUT_MS = 600_000


def _overrides(key: str, value: Any) -> list[str]:
    try:
        words = value if isinstance(value, list) else shlex.split(value and text(key, value))
    except ValueError:
        raise ConfigError(f"{key} is {value!r:.100}. Give a list of overrides.") from None
    for word in words:
        if not re.match(r"\+?\w[^=\s]*=", text(key, word)):
            raise ConfigError(
                f"{key} has {word!r:.60}. It takes LiBai's overrides, such as graph.enabled=False."
            )
        if "storage_options" in word:
            raise ConfigError(f"{key} cannot hold storage_options, since the result file repeats them.")
    return words


_SCHEDULE = choice("cosine", "linear", "constant")
_IDENTITY = ("run_id", "testcase", "output_dir")
# The two sections that a result has. In a job, any key may stand in either.
CONFIG: dict[str, values.Reader] = {
    **dict.fromkeys((*_IDENTITY, "framework", "model", "model_config", "tokenizer", *DATASETS), text),
    "device": read_device,
    **dict.fromkeys(("timeout_ms", "startup_timeout_ms", "measured_iterations"), whole(1)),
    "warmup_iterations": whole(0),
}
TRAIN_ARGS: dict[str, values.Reader] = {
    "parallel": read_parallel,
    **dict.fromkeys(("mbs", "gbs", "seq_len", "train_iters", *SIZES), whole(1)),
    **dict.fromkeys(("seed", "warmup_steps", "eval_interval", "save_interval"), whole(0)),
    "eval_iters": whole(1),
    **dict.fromkeys(("lr", "min_lr", "weight_decay", "clip_grad"), number()),
    **dict.fromkeys(("warmup_ratio", "beta1", "beta2"), number(1)),
    **dict.fromkeys(("lr_scheduler", "lr_scheduler_type"), _SCHEDULE),
    "precision": choice("fp32", "bf16", "fp16", float32="fp32", bfloat16="bf16", float16="fp16"),
    "optimizer": choice("adam", "adamw", "sgd"),
    "extra_args": _overrides,
}
_READERS = CONFIG | TRAIN_ARGS
# What a run writes for itself, and so may be left in a job that began as a result.
_OUTPUTS = ("command", "time", "success", "result_code", "error_msg", "environment", "metrics", "resolved")


@dataclass(frozen=True)
class Identity:
    """Whose result this is, and where it goes. Even a job that is refused has one."""

    run_id: str
    testcase: str
    output_dir: Path

    def file(self, ending: str) -> Path:
        return self.output_dir / f"{self.run_id}_{ending}"

    @property
    def run_folder(self) -> Path:
        return self.output_dir / self.run_id


def read_job_file(source: str) -> tuple[dict[str, Any], Path]:
    """The outer object of a file, or of JSON given in its place, and the folder that its paths may start from."""
    if source.lstrip().startswith("{"):
        return values.parse_json(source, "The job"), Path.cwd()
    if not os.path.isfile(path := Path(find_file(source, "bench"))):
        raise ConfigError(f"There is no job file {source} (working folder: {Path.cwd()}).")
    return values.parse_json(read_text(path), path), path.parent


def identify(content: dict[str, Any]) -> Identity:
    def picked(section: Any, names: tuple[str, ...]) -> dict[str, Any]:
        items = section.items() if isinstance(section, dict) else ()
        return values.section("The job", {k: v for k, v in items if k.strip().lower() in names}, names)

    given = picked(content, _IDENTITY)
    config = picked(content, ("config",)).get("config")
    for section in config, picked(config, ("train_args",)).get("train_args"):
        values.merge(given, picked(section, _IDENTITY))
    given = {key: text(key, value) for key, value in given.items() if value != ""}
    testcase = given.get("testcase", "train.LiBai.Pretrain")
    task = re.sub(r"\W", "", testcase.rpartition(".")[2])[:40]
    tag = "".join(random.SystemRandom().choices(string.ascii_lowercase + string.digits, k=8))
    run_id = given.get("run_id", f"train.libai.{task}.{time.strftime('%Y%m%d%H%M')}.{tag}")
    if "/" in run_id or run_id.startswith(".") or len(run_id.encode()) > 200:
        raise ConfigError(
            f"run_id is {run_id!r:.100}. It begins file names: no slash or first dot, 200 bytes at most."
        )
    folder = os.path.expanduser(given.get("output_dir", "output/bench/train"))
    return Identity(run_id, testcase, Path(os.path.abspath(folder)))


def read_settings(content: dict[str, Any], base: Path) -> tuple[dict[str, Any], list[str]]:
    """The job's settings in one table, and notes on those that are not followed to the letter."""
    given = values.section("The job", content, ("config", *_IDENTITY, *_OUTPUTS))
    if "config" not in given:
        raise ConfigError('The job has no "config", which holds its settings.')
    values.merge(given, values.section("config", given.pop("config"), ("train_args", "command", *_READERS)))
    values.merge(given, values.section("train_args", given.pop("train_args", {}), _READERS))
    notes = [f"{key} is not a setting, and is ignored." for key in _OUTPUTS if given.pop(key, None)]
    if given.get("train_dataset") == "":
        raise ConfigError("train_dataset is empty. Give mock, the prefix of token files, or text.")
    job = {key: _READERS[key](key, value) for key, value in given.items() if value != ""}
    if "lr_scheduler" in job:
        values.merge(job, {"lr_scheduler_type": job.pop("lr_scheduler")})
    _find_files(job, base)
    steps = _check_labels, _settle_data, _settle_length, _check_sizes, _idle_settings
    return job, [*notes, *(note for step in steps for note in step(job))]


def as_json(job: dict[str, Any]) -> str:
    """What `read_job_file` takes in place of a file."""
    return json.dumps({"config": job})


def is_token_prefix(path: str) -> bool:
    return path.endswith((".bin", ".idx")) or any(os.path.isfile(path + end) for end in (".bin", ".idx"))


def _find_files(job: dict[str, Any], base: Path) -> None:
    def found(key: str, *endings: str) -> str | None:
        paths = (os.path.abspath(folder / os.path.expanduser(job[key])) for folder in (Path.cwd(), base))
        return next(
            (path for path in paths if any(os.path.exists(path + end) for end in ("", *endings))), None
        )

    def missing(key: str, remedy: str) -> ConfigError:
        return ConfigError(f"{key} is {job[key]!r}, which is not in {Path.cwd()} or beside the job. {remedy}")

    if "model" not in job:
        raise ConfigError(f"The job has no model. Give one of {', '.join(MODELS)}, or the path of a config.")
    if job["model"].lower().endswith((".py", ".yaml", ".yml")):
        if not os.path.isfile(config := found("model") or find_file(job["model"])):
            raise missing("model", "Correct the path.")
        job["model"] = config
    else:
        job["model"] = choice(*MODELS, gpt2="gpt")("model", job["model"])
    if "model_config" in job:
        if not (path := found("model_config")):
            raise missing("model_config", "Give the path of a JSON file.")
        job["model_config"] = os.path.join(path, "config.json") if os.path.isdir(path) else path
    if "tokenizer" in job:  # anything else is a name on the hub
        job["tokenizer"] = (
            BYTES if job["tokenizer"].lower() == BYTES else found("tokenizer") or job["tokenizer"]
        )
    for key in (key for key in DATASETS if key in job):
        if not (path := MOCK if job[key].lower() == MOCK else found(key, ".bin", ".idx")):
            raise missing(key, "Give mock, the prefix of token files, or a file or folder of text.")
        if path.lower().endswith((".json", ".jsonl", ".parquet")):
            raise ConfigError(
                f"{key} is {path}, which is not plain text. Convert it with tools/preprocess_data.py."
            )
        job[key] = path


def _check_labels(job: dict[str, Any]) -> Iterator[str]:
    if (framework := job.get("framework", "libai")).lower() != "libai":
        yield f"framework is {framework}, but LiBai runs the job, and the result says so."
    testcase = job.get("testcase", "train")
    task = testcase.rpartition(".")[2].lower()
    if not testcase.startswith("train") or task in ("lora", "rlhf"):
        raise ConfigError(
            f"testcase is {testcase!r}, which is not supported. Give one like train.LiBai.Pretrain."
        )
    if task == "sft":
        yield "The testcase is only a label: the job trains all weights, on every token of its data."


def _settle_data(job: dict[str, Any]) -> Iterator[str]:
    if "train_dataset" not in job:
        if (
            any(job.get(key, MOCK) != MOCK for key in DATASETS)
            or job["model"] not in MODELS
            and job.keys() & DATASETS
        ):
            raise ConfigError("The job has data to evaluate, but no train_dataset. Give it one.")
        if job["model"] in MODELS:
            job["train_dataset"] = MOCK
            yield "The job has no train_dataset, so it trains on mock data."
    if "train_dataset" in job and "seq_len" not in job:
        raise ConfigError("The job has no seq_len. Give the number of tokens in a sample.")


def _settle_length(job: dict[str, Any]) -> Iterator[str]:
    warmup, measured = job.setdefault("warmup_iterations", 0), job.get("measured_iterations")
    if "train_iters" not in job and not measured:
        raise ConfigError("The job has no length. Give train_iters, or measured_iterations.")
    length = job.setdefault("train_iters", warmup + (measured or 0))
    if warmup >= length:
        raise ConfigError(
            f"warmup_iterations is {warmup}, which leaves none of train_iters={length} to measure."
        )
    job["measured_iterations"] = length - warmup
    if measured not in (None, length - warmup):
        yield f"measured_iterations is {measured}, but train_iters decides: {length - warmup} are measured."
    if job.get("warmup_ratio") and job.get("warmup_steps"):
        raise ConfigError("The job has both warmup_ratio and warmup_steps. Keep one.")
    if job.get("warmup_steps", 0) > length:
        raise ConfigError(f"warmup_steps is {job['warmup_steps']}, more than train_iters={length}. Lower it.")
    if not warmup:
        yield "There are no warmup_iterations, so the first throughput includes compiling the graph."


def _check_sizes(job: dict[str, Any]) -> Iterator[str]:
    data, ranks = job.get("parallel", {}).get("dp", 1), count_ranks(job.get("parallel"))
    if job["model"] in MODELS and not job.keys() & {"mbs", "gbs"}:
        raise ConfigError("The job has no batch size. Give mbs, gbs or both.")
    if job.get("gbs", 0) % (job.get("mbs", 1) * data):
        raise ConfigError(
            f"gbs is {job['gbs']}, which is not a multiple of mbs ({job.get('mbs', 1)}) x dp ({data})."
        )
    for key in "beta1", "beta2":
        if key in job and (job[key] == 1 or job.get("optimizer") == "sgd"):
            raise ConfigError(f"{key} is {job[key]}. It must be below 1, and goes only with Adam.")
    if ids := job.get("device", {}).get("device_ids"):
        if job["device"]["gpu_platform"] == "cpu":
            yield "device.device_ids has no effect on a CPU."
        elif len(ids) < ranks:
            raise ConfigError(
                f"device.device_ids names {len(ids)} GPUs, but parallel asks for {ranks} ranks."
            )
        elif len(ids) > ranks:
            yield f"parallel asks for {ranks} ranks, so only the first {ranks} of device.device_ids are used."


def _idle_settings(job: dict[str, Any]) -> Iterator[str]:
    if job.get("min_lr") and job.get("lr_scheduler_type") == "constant":
        yield "min_lr has no effect on a constant schedule."
    if "train_dataset" in job:  # otherwise the job's config brings the data
        if job.get("eval_interval") and "validation_dataset" not in job:
            yield "eval_interval has no effect, because the job has no validation_dataset."
        if "eval_iters" in job and not job.keys() & DATASETS[1:]:
            yield "eval_iters has no effect, because the job has no data to evaluate."
