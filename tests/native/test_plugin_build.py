"""The compile cache. A script stands in for the compiler, which takes half a minute."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from libai.native import build
from libai.native.build import ensure_built
from tests.ranks import launch_env

WRITES_OUTPUT = 'for last; do :; done; echo object > "$last"'


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Installs a shell script as $CXX; returns a function that counts its runs."""
    monkeypatch.delenv("LIBAI_KERNELS", raising=False)
    monkeypatch.setenv("LIBAI_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def install(body, name="cxx"):
        script, runs = tmp_path / name, tmp_path / f"{name}.runs"
        runs.touch()
        script.write_text(f'#!/bin/sh\necho >> "{runs}"\n{body}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        return lambda: len(runs.read_text())

    return install


def test_simultaneous_callers_compile_once(compiler, capsys):
    compiler(WRITES_OUTPUT)
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: ensure_built().library, range(4)))
    assert library.parent.name == "my cache"
    assert capsys.readouterr().err.count("Compiling") == 1
    assert sorted(path.suffix for path in library.parent.iterdir()) == [".lock", ".so"]


def test_a_changed_source_is_compiled_again(compiler, tmp_path, monkeypatch):
    compiler(WRITES_OUTPUT)
    (tmp_path / "csrc").mkdir()
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    libraries = []
    for text in ("int a;", "int b;", "int a;"):
        (tmp_path / "csrc/plugin.cpp").write_text(text)
        libraries.append(ensure_built().library)
    assert libraries[0] == libraries[2] != libraries[1]


def test_a_failure_is_remembered_until_the_compiler_changes(compiler, tmp_path):
    runs = compiler("echo no such header; exit 1")
    first, count = ensure_built(), runs()
    (log,) = (tmp_path / "my cache").glob("*.log")
    assert first.library is None and str(log) in first.reason and "no such header" in log.read_text()
    assert ensure_built() == first and runs() == count
    compiler(WRITES_OUTPUT, name="better")
    assert ensure_built().library


def test_a_killed_compiler_is_tried_again(compiler):
    runs = compiler("kill -9 $$")
    assert "signal 9" in ensure_built().reason
    count = runs()
    ensure_built()
    assert runs() > count


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"?" + data[1:]])
def test_a_damaged_library_is_named_and_compiled_again(compiler, capsys, monkeypatch, damage):
    compiler(WRITES_OUTPUT)
    library = ensure_built().library
    library.write_bytes(damage(whole := library.read_bytes()))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert f"{library} is damaged" in ensure_built().reason
    assert ensure_built().library.read_bytes() == whole
    assert f"{library} is damaged" in capsys.readouterr().err


def test_a_full_disk_is_not_remembered_as_a_failure(compiler, tmp_path):
    compiler(f'[ -e "{tmp_path}/freed" ] || {{ echo No space left on device; exit 1; }}; {WRITES_OUTPUT}')
    assert "No space left on device" in ensure_built().reason
    (tmp_path / "freed").touch()
    assert ensure_built().library


def test_no_compiler(compiler, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    library, reason = ensure_built()
    assert library is None and "no C++ compiler" in reason


def test_an_unusable_cache_gives_way_to_the_temporary_folder(compiler, tmp_path):
    compiler(WRITES_OUTPUT)
    (tmp_path / "my cache").write_text("a file")
    assert ensure_built().library.parent.name.startswith("libai-")


def test_another_environment_gets_a_library_of_its_own(tmp_path):
    # The library names its environment's OneFlow by path, and crashes any other that loads it.
    (tmp_path / "oneflow").symlink_to(build.oneflow_folder())
    command = [sys.executable, "-c", "from libai.native import build; print(build._fingerprint())"]
    other = subprocess.run(command, env=launch_env({"PYTHONPATH": tmp_path}), capture_output=True, text=True)
    assert len(other.stdout.strip()) == 20 and other.stdout.strip() != build._fingerprint()
