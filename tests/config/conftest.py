import sys
import textwrap

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into a fresh working folder that is on sys.path, and forgets its modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        sys.path_importer_cache.clear()
        return path

    yield write
    for name in set(sys.modules) - before:
        if (tmp_path / name.partition(".")[0]).exists() or (tmp_path / f"{name}.py").exists():
            del sys.modules[name]
