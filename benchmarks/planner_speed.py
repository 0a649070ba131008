"""The CPU time and memory that `libai plan` takes for DeepSeek-V3 on 1,024 A100s, at 15,360 x 4,096 tokens."""

import resource
import sys
import tempfile

from benchmarks.measure import run
from benchmarks.planner_memory import write_config


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(folder, "deepseek_v3", {}, 4096)
        options = (
            "--machine",
            "a100",
            "--length",
            4096,
            "train.global_batch_size=15360",
            "train.amp.enabled=True",
        )
        print(run([sys.executable, "-m", "libai.cli", "plan", config, 1024, *options]))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{used.ru_utime + used.ru_stime:.0f} s of CPU time, and {used.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
