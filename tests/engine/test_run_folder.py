import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from libai.config.nodes import as_config
from libai.engine import run_folder
from libai.engine.run_folder import claim, set_aside_earlier_run
from libai.errors import ConfigError

RUN = [
    "config.yaml",
    "config.1.yaml",
    "run.json",
    "run.1.json",
    "log.txt",
    "log.txt.rank1",
    "metrics.json",
    "events.out.tfevents.1.host",
    "last_checkpoint",
    "trace.json",
    "model_0000004/cut-off.safetensors",
    "model_final/manifest.json",
    "ema_0000004/manifest.json",
]
OTHERS = [
    "config.py",
    "corpus.txt",
    "traces.json",
    "model_zoo/weights.bin",
    "model_card.md",
    "model_2/log.txt",
    "sweep/config.yaml",
    "pretrained/manifest.json",
]

# Loaded by path, since the engine package would import OneFlow. The worker stays until its input closes.
HOLDER = """
import os, runpy, sys
runpy.run_path(sys.argv[1])["claim"](sys.argv[2])
if os.fork() == 0:
    print("ready", flush=True)
sys.stdin.read()
"""


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_a_folder_is_held_by_one_live_process_and_not_by_its_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_PATIENCE_SECONDS", 0.1)
    folder = tmp_path / "输出/run #1"
    command = [sys.executable, "-c", HOLDER, run_folder.__file__, str(folder)]
    checkout = Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=checkout) as holder:
        assert holder.stdout.readline() == b"ready\n"
        with pytest.raises(ConfigError, match=f"pid {holder.pid} .*run #1"):
            claim(folder)
        holder.kill()
        holder.wait()
        claim(folder)
    claim(folder / ".." / folder.name)
    assert f"pid {os.getpid()} " in (folder / ".lock").read_text()


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot write to the output folder .*file/out"):
        claim(tmp_path / "file/out")


def test_only_the_runs_own_files_move(tmp_path):
    fill(tmp_path, OTHERS)
    assert set_aside_earlier_run(tmp_path, as_config({})) is None
    expected = {name: name for name in OTHERS}
    for _ in range(2):
        fill(tmp_path, RUN)
        place = set_aside_earlier_run(tmp_path, as_config({}))
        assert place.parent == tmp_path / "previous"
        expected |= {str(place.relative_to(tmp_path) / name): name for name in RUN}
    assert files(tmp_path) == expected and len(expected) == len(OTHERS) + 2 * len(RUN)


def test_paths_into_the_old_run_follow_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = Path("lr=0.1 ${x}")
    fill(out, RUN + OTHERS)
    Path("link").symlink_to(out / "model_final")
    escaped = r"lr=0.1 \${x}"
    moving = [f"./{escaped}/model_final/", "${out}/model_final", tmp_path / out / "model_final", ("link",)]
    staying = ["${out}/corpus.txt", "${out}/model_final_2", "model_final", "", "???", "${absent}", "a" * 5000]
    cfg = as_config(
        dict(out=escaped, moving=moving, file="${out}/model_final/manifest.json", staying=staying)
    )
    place = set_aside_earlier_run(out, cfg)
    new = place / "model_final"
    assert list(cfg.moving) == [str(new), str(new), new, (str(new),)]
    assert Path(cfg.file).read_text() == "model_final/manifest.json"
    assert cfg.out == str(out) and repr(cfg.staying) == repr(staying)


@pytest.mark.parametrize("renames", [0, 1, 5, len(RUN)])
def test_a_crash_half_way_is_undone_by_the_next_run(tmp_path, monkeypatch, renames):
    fill(tmp_path, RUN)
    before, rename, budget = files(tmp_path), Path.rename, iter(range(renames))

    def rename_until_the_crash(self, target):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        rename(self, target)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_the_crash)
        set_aside_earlier_run(tmp_path, as_config({}))
    assert len(list((tmp_path / "previous/.moving").iterdir())) == renames
    claim(tmp_path)
    assert files(tmp_path) == before
