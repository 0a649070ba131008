import codecs
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import libai
from libai.config import LazyConfig, get_config, instantiate
from libai.errors import ConfigError


def test_keeps_public_mappings_and_gives_any_value_by_key(project):
    path = project(
        "c.py",
        """
        from omegaconf import OmegaConf
        width = 4
        _private = dict(a=1)
        my_cfg = dict(width=width, twice="${my_cfg.width}")
        sizes = OmegaConf.create([1, 2])
        """,
    )
    cfg = LazyConfig.load(path)
    assert list(cfg) == ["my_cfg", "sizes"] and cfg.my_cfg.twice == 4
    assert LazyConfig.load(path, "width") == 4
    assert LazyConfig.load(str(path), ("width", "_private"))[1].a == 1
    with pytest.raises(ConfigError, match="nearest is width"):
        LazyConfig.load(path, "widht")


def test_relative_imports_are_fresh_and_need_no_package(project):
    project("odd name/base/a.py", "part = dict(x=1)")
    project("odd name/base/b.py", "other = dict(y=2)")
    project("odd name/up.py", "top = dict(z=3)")
    path = project(
        "odd name/run/c.py",
        """
        from libai.config import LazyConfig
        from ..base.a import part as first
        first.x = 10
        from ..base.a import part as second
        from ..base import b
        from ..up import *
        other = b.other
        loaded = LazyConfig.load_rel("../up.py", "top")
        """,
    )
    assert LazyConfig.load(path) == {
        "first": {"x": 10},
        "second": {"x": 1},
        "other": {"y": 2},
        "top": {"z": 3},
        "loaded": {"z": 3},
    }


BASE = "from omegaconf import OmegaConf\npart = OmegaConf.create(dict(x=1))\n"


@pytest.mark.parametrize(
    ("module", "source"),
    [("configs.base", BASE), ("mine.settings", BASE), ("mine.net", BASE + "class Net: pass")],
)
def test_absolute_imports_are_shared_in_a_load_and_never_between_loads(project, module, source):
    project(module.replace(".", "/") + ".py", source)
    project("edit.py", f"from {module} import part\npart.x = 2")
    both = project("both.py", f"from .edit import part as _edited\nfrom {module} import part")
    plain = project("plain.py", f"from {module} import part")
    assert [LazyConfig.load(path).part.x for path in (both, plain, both, plain)] == [2, 1, 2, 1]


def test_every_spelling_of_an_absolute_import(project):
    project("configs/sub/base.py", "part = dict(x=1)")
    project("mine/configs/base.py", "from configs.sub.base import part\npart.x += 1")
    path = project(
        "c.py",
        """
        import configs.sub.base
        import configs.sub.base as aliased
        from configs.sub import base
        from mine.configs import base as inherited
        a, b, c, d = configs.sub.base.part, aliased.part, base.part, inherited.part
        """,
    )
    for _ in range(2):
        assert LazyConfig.load(path) == {name: {"x": 2} for name in "abcd"}


@pytest.mark.parametrize("statement", ["from mine.net import Net", "from ..net import Net"])
def test_code_keeps_its_import_path(project, statement):
    project("mine/net.py", "class Net: pass")
    path = project(
        "mine/configs/c.py", f"from libai.config import LazyCall\n{statement}\nm = LazyCall(Net)()"
    )
    LazyConfig.save(LazyConfig.load(path), "saved.yaml")
    assert type(instantiate(LazyConfig.load("saved.yaml").m)) is sys.modules["mine.net"].Net


def test_dataclass_in_a_config(project):
    source = """
        from __future__ import annotations
        from dataclasses import dataclass
        from libai.config import LazyCall
        @dataclass
        class Shape:
            width: int
        shape = LazyCall(Shape)(width=2)
    """
    assert instantiate(LazyConfig.load(project("c.py", source)).shape).width == 2


def test_an_installed_package_serves_configs_anywhere_without_oneflow(tmp_path):
    """The layout of a wheel, used from a project whose own configs/ has no common/."""
    site, source = tmp_path / "site", Path(libai.__file__).parent
    shutil.copytree(source / "config", site / "libai/config")
    for name in ("__init__.py", "errors.py", "files.py"):
        shutil.copy(source / name, site / "libai")
    files = {
        "site/libai/config/configs/common/train.py": "train = dict(steps=1)",
        "site/libai/config/configs/recipe.py": "from configs.common.train import train\ntrain.steps += 1",
        "mine/configs/__init__.py": "",
        "mine/configs/extra.py": "extra = dict(a=1)",
        "mine/configs/recipe.py": "from configs.recipe import train\nfrom configs.extra import extra",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = f"""
import os, sys
sys.path[:0] = [{str(site)!r}, ""]
from libai.config import LazyConfig, get_config
import libai.config.check
for folder in ("mine", ".."):
    os.chdir(folder)
    cfg = LazyConfig.load({str(tmp_path / "mine/configs/recipe.py")!r})
    assert cfg == dict(train=dict(steps=2), extra=dict(a=1)), cfg
assert get_config("common/train.py").train.steps == 1
assert not {{"oneflow", "configs"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_shipped_configs_are_fresh(project):
    edits = project("c.py", "from configs.common.train import train\ntrain.seed = 5")
    assert LazyConfig.load(edits).train.seed == 5
    get_config("common/train.py").train.seed = 6
    assert get_config("common/train.py").train.seed == 1234
    with pytest.raises(ConfigError, match="nearest is common/train.py"):
        get_config("common/trian.py")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a = 1\nb = dict(x=1 y=2)", r"c\.py, line 2: .*syntax"),
        ("from .base import part\npart.inner.x = 1", r"c\.py, line 2: inner: Missing key"),
        ("from .base import prat", r"c\.py, line 1: .*base\.py defines no prat. The nearest is part"),
        ("from .common.train import train", "from configs.common.train import"),
        ("from configs.common.trian import train", "nearest in LiBai is configs.common.train"),
        ("from .c import x", "circle"),
        ("a = {(1, 2): 3}", "key type"),
        ("a = {}\na['b'] = a", r"c\.py has a dict that contains itself"),
    ],
)
def test_mistakes_name_file_and_line(project, source, message):
    project("base.py", "part = dict(x=1)")
    with pytest.raises(ConfigError, match=message):
        LazyConfig.load(project("c.py", source))


@pytest.mark.parametrize("expression", ["1" + "+1" * 200_000, "-" * 100_000 + "1"], ids=["sum", "signs"])
def test_an_expression_too_deep_for_python_is_refused(project, expression):
    deep = project("deep.py", f"a = dict(b={expression})")
    for config in deep, project("c.py", "from deep import a"):
        with pytest.raises(ConfigError, match=r"deep\.py has an expression that is nested too deeply"):
            LazyConfig.load(config)


def test_the_users_own_error_keeps_its_traceback(project):
    with pytest.raises(ZeroDivisionError) as caught:
        LazyConfig.load(project("c.py", "a = 1\nb = a / 0"))
    assert traceback.extract_tb(caught.tb)[-1].line == "b = a / 0"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "--config-file"),
        ("recipe.yaml", "Did you mean recipe.yml"),
        (".", "folder"),
        ("a.txt", "must end"),
    ],
)
def test_not_a_config(project, name, message):
    project("recipe.yml", "a: {}")
    project("a.txt", "")
    with pytest.raises(ConfigError, match=message):
        LazyConfig.load(name)


TEXT = "a = dict(\r\n    name='café')\r\n"


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF8 + TEXT.encode(), TEXT.encode("utf-16"), f"# coding: cp1252\n{TEXT}".encode("cp1252")],
)
def test_as_editors_save_it(tmp_path, data):
    (tmp_path / "c.py").write_bytes(data)
    assert LazyConfig.load(tmp_path / "c.py").a.name == "café"
