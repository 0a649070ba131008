import subprocess
import sys

from tests.inference import searching
from tests.ranks import ROOT, launch_env


def infer(*words):
    command, env = ["bash", ROOT / "tools" / "infer.sh", *words], launch_env({"LIBAI_PYTHON": sys.executable})
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, timeout=600)


def test_a_pipeline_for_the_original_runs_from_infer_sh_on_two_stages():
    (ids,) = searching.load("gpt2").generate([[5, 19, 35]], num_beams=3, max_length=10).tolist()
    done = infer(searching.PROJECT / "storyteller_pipeline.py", 2, searching.TINY / "gpt2", 1, 2, "5 19 35")
    assert done.returncode == 0, done.stderr
    assert f"rank 0: {[{'generated_text': ' '.join(map(str, ids))}]}" in done.stdout
    assert "rank 1: {}" in done.stdout + done.stderr


def test_infer_sh_without_ranks_shows_its_usage():
    done = infer("script.py")
    assert done.returncode == 2 and "infer.sh FILE N" in done.stderr
