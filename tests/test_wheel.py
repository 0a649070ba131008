"""The wheel, and an installation of it with no checkout in sight."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ranks import ROOT, launch_env
from tests.runs import column


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from an sdist, as `python -m build` does, so that MANIFEST.in is checked too."""
    source = tmp_path_factory.mktemp("source")
    for name in ("libai", "configs", "projects", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def build(kind, folder):
        code = f"import setuptools.build_meta as backend; backend.build_{kind}('dist')"
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
        return next((folder / "dist").iterdir())

    unpacked = tmp_path_factory.mktemp("sdist")
    shutil.unpack_archive(build("sdist", source), unpacked)
    with zipfile.ZipFile(build("wheel", next(unpacked.iterdir()))) as archive:
        yield archive


def files_under(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(ROOT)) for path in paths if path.is_file()}


def test_the_wheel_holds_the_package_its_sources_configs_and_templates_under_one_name(wheel):
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    configs = {f"libai/config/{name}" for name in files_under("configs")}
    templates = {name.replace("projects", "libai/cli/templates", 1) for name in files_under("projects")}
    assert shipped == files_under("libai") | configs | templates


def test_the_pins_satisfy_the_declared_ranges(wheel):
    def pins(*files):
        lines = [line for file in files for line in (ROOT / file).read_text().splitlines()]
        pairs = [line.split("==") for line in lines if line and not line.startswith("#")]
        return {canonicalize_name(name): version for name, version in pairs}

    metadata = email.message_from_bytes(wheel.read(next(n for n in wheel.namelist() if "METADATA" in n)))
    for needed in map(Requirement, metadata.get_all("Requires-Dist")):
        name = canonicalize_name(needed.name)
        if needed.marker is None:
            assert pins("requirements.txt")[name] in needed.specifier
        elif needed.marker.evaluate({"extra": "dev"}):
            assert pins("requirements.txt", "requirements-dev.txt")[name] in needed.specifier


@pytest.fixture(scope="module")
def libai(wheel, tmp_path_factory):
    """Runs the command of a read-only installation, which borrows this environment's dependencies."""
    home = tmp_path_factory.mktemp("installed")
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "--disable-pip-version-check"]
    env = {key: value for key, value in launch_env().items() if key != "PYTHONPATH"}
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel.filename], env=env, check=True
    )
    # The .pth files in a folder named this way are not read, so an editable checkout stays out.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    # Root ignores permissions. In a user namespace it is an ordinary user who can still read the interpreter.
    as_user = [shutil.which("unshare"), "--map-user=1000", "--map-group=1000"]
    if os.geteuid() or not as_user[0] or subprocess.run([*as_user, "true"], capture_output=True).returncode:
        as_user = []

    def run(folder, *words, **variables):
        command = [*as_user, home / "bin" / "libai", *words]
        done = subprocess.run(
            command, cwd=folder, env=env | variables, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    yield run
    subprocess.run(["chmod", "-R", "u+w", home], check=True)


def test_the_installed_recipe_runs_on_the_fast_kernels(libai, tmp_path):
    small = "model.cfg.hidden_layers=1", "train.train_iter=2", "train.log_period=1", "train.sample.tokens=2"
    log = libai(tmp_path, "train", "gpt_quickstart.py", "2", *small, "train.evaluation.enabled=False")
    assert "LiBai's plug-in" in log and len(column(tmp_path / "output" / "gpt_quickstart")) == 2
    assert '"git": null' in (tmp_path / "output" / "gpt_quickstart" / "run.json").read_text()


def test_a_new_project_trains_without_a_compiler(libai, tmp_path):
    bare = dict(PATH=str(tmp_path / "nothing"), CXX="", LIBAI_CACHE=str(tmp_path / "cache"))
    libai(tmp_path, "new", "mine", **bare)
    assert "from configs.common" in (tmp_path / "projects/mine/configs/config.py").read_text()
    short = "train.train_epoch=0", "train.train_iter=2", "train.log_period=1", "train.evaluation.eval_iter=1"
    log = libai(tmp_path, "train", "projects/mine/configs/config.py", "1", *short, **bare)
    assert "no C++ compiler" in log and len(column(tmp_path / "output" / "mine")) == 2
