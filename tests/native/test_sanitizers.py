import subprocess
from pathlib import Path

from libai.native.build import SOURCES


def test_the_kernels_stay_inside_their_arrays(tmp_path):
    sources = [Path(__file__).with_name("exercise_kernels.cpp"), *SOURCES.glob("*.cpp")]
    flags = "-std=c++14 -O0 -march=native -fopenmp -fsanitize=address,undefined -fno-sanitize-recover=all"
    program = tmp_path / "exercise"
    arithmetic = [source for source in sources if source.stem != "plugin"]
    subprocess.run(["g++", *flags.split(), f"-I{SOURCES}", *arithmetic, "-o", program], check=True)
    run = subprocess.run([program], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "no faults\n"), run.stderr
    assert "AddressSanitizer" in subprocess.run([program, "overrun"], capture_output=True, text=True).stderr
