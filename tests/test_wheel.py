import email
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ranks import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from an sdist, as `python -m build` does, so that MANIFEST.in is checked too."""
    source = tmp_path_factory.mktemp("source")
    for name in ("libai", "configs", "tests"):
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


def test_the_wheel_holds_the_package_its_sources_and_the_configs_under_one_name(wheel):
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == files_under("libai") | {f"libai/config/{name}" for name in files_under("configs")}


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
            assert pins("requirements-dev.txt")[name] in needed.specifier
