import codecs
import http
import json
import math
import subprocess
import sys
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from libai.config import LazyCall, LazyConfig, instantiate
from libai.config.nodes import as_config, escape
from libai.errors import ConfigError

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

LOOKALIKES = [
    "1e-4",
    "007",
    "0,5",
    "None",
    "null",
    "no",
    "1:30",
    "2024-01-02",
    "=",
    "<<",
    "~",
    "",
    " a ",
    "“a”",
]
texts = (
    st.text(max_size=8) | st.sampled_from(LOOKALIKES) | st.text("${}\\a0e.-:# \n\x85\xa0\udc80", max_size=8)
)
objects = st.sampled_from(
    [len, Fraction, json.dumps, http.HTTPStatus.OK, Fraction.from_float, Path("a/${b}")]
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=4) | texts.map(escape)
trees = st.recursive(
    leaves | objects,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(texts | st.integers(), inner, max_size=3)
    ),
    max_leaves=10,
)


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) if isinstance(a, float) else a == b


@quick
@given(tree=trees)
def test_round_trip(tmp_path, tree):
    path = tmp_path / "c.yaml"
    LazyConfig.save(as_config({"tree": tree}), path)
    assert same(OmegaConf.to_container(LazyConfig.load(path)), {"tree": tree})
    assert yaml.safe_load(path.read_text())["_version_"] == 1


@quick
@given(text=texts)
def test_text_is_text_to_any_reader(tmp_path, text):
    path = tmp_path / "c.yaml"
    LazyConfig.save(as_config({"a": escape(text)}), path)
    assert LazyConfig.load(path).a == text
    assert yaml.safe_load(path.read_text())["a"] == escape(text)


def test_saved_form(tmp_path):
    call = LazyCall(Namespace)(size="${train.size}", order={"b": np.int64(1), "a": 2}, loads=json.JSONDecoder)
    cfg = as_config({"train": {"size": 2, "lr": 1e-8}, "model": call})
    LazyConfig.save(cfg, tmp_path / "new/c.yaml")
    assert (tmp_path / "new/c.yaml").read_text().splitlines() == [
        "_version_: 1",
        "model:",
        "  _target_: argparse.Namespace",
        "  loads:",
        "    _import_: json.JSONDecoder",
        "  order:",
        "    b: 1",
        "    a: 2",
        "  size: ${train.size}",
        "train:",
        "  lr: 1.0e-08",
        "  size: 2",
    ]
    built = instantiate(LazyConfig.load(tmp_path / "new/c.yaml").model)
    assert vars(built) == {"loads": json.JSONDecoder, "order": {"b": 1, "a": 2}, "size": 2}


def test_oneflow_objects(tmp_path):
    from libai.runtime import flow, nn

    values = [
        flow.bfloat16,
        flow.sbp.broadcast,
        nn.init.xavier_normal_,
        nn.functional.gelu,
        flow.tanh,
        nn.ReLU,
    ]
    cfg = as_config({"optim": LazyCall(flow.optim.AdamW)(betas=(0.9, 0.95)), "objects": values})
    LazyConfig.save(cfg, tmp_path / "c.yaml")
    loaded = LazyConfig.load(tmp_path / "c.yaml")
    assert list(loaded.objects) == values and loaded.optim._target_ == "oneflow.optim.AdamW"
    optimizer = instantiate(loaded.optim, params=[nn.Parameter(flow.ones(1))])
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.95)


def test_what_no_config_file_built_is_refused_by_key(project, tmp_path):
    def maker():
        return lambda: None

    cfg = as_config({"model": dict(parts=[Fraction(1)], init=maker())})
    project("saved.yaml", "old: {}")
    with pytest.raises(
        ConfigError, match=r"(?s)model.init was made inside.*parts\[0\] is an instance of Fraction"
    ):
        LazyConfig.save(cfg, "saved.yaml")
    assert (tmp_path / "saved.yaml").read_text() == "old: {}"


def test_a_new_process_loads_the_yaml_but_could_not_load_a_scripts_class(project):
    project("net.py", "def make(width): return width * 2")
    source = "from libai.config import LazyCall\nfrom net import make\nmodel = LazyCall(make)(width=4)"
    LazyConfig.save(LazyConfig.load(project("c.py", source)), "saved.yaml")
    script = """
from libai.config import LazyConfig, instantiate
cfg = LazyConfig.load("saved.yaml")
print(instantiate(cfg.model))
class Local: pass
cfg.model.width = Local
LazyConfig.save(cfg, "again.yaml")
"""
    checkout = Path(__file__).parents[2]
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(checkout)!r}){script}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "8\n"
    assert "model.width is Local, which is defined in the training script" in done.stderr


def load(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return LazyConfig.load(tmp_path / "c.yaml")


CLEAN = "train:\n  name: café\n  lr: 1e-4\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace("\n", "\n\t\n\t# a note\n"),
        f"---\n{CLEAN}---\n",
        "base: &b {name: café, lr: 1}\ntrain:\n  <<: *b\n  lr: 1E-4",
    ],
)
def test_as_editors_save_it(tmp_path, data):
    assert load(tmp_path, data).train == {"name": "café", "lr": 0.0001}


def test_scalars(tmp_path):
    cfg = load(tmp_path, "a: [1e3, -.5, 1.5e3, 10_000, .inf, None, ~, no, 1:30, 2024-01-02, '007', 0, 0.5]")
    expected = [1e3, -0.5, 1500.0, 10000, math.inf, None, None, False, "1:30", "2024-01-02", "007", 0, 0.5]
    assert same(list(cfg.a), expected)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
TOWER = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
REFUSED = {
    "syntax": ("a:\n  b: [1, 2\nc: 3", r"c\.yaml, line 3: .*from line 2"),
    "tab": ("a:\n\tb: 1", "line 2: .*not tabs"),
    "duplicate": ("a:\n  b: 1\n  b: 2", "line 3: b was already set on line 2"),
    "octal": ("a: 010", "line 1: 010 could be a number or text"),
    "comma": ("a: 0,001", "could be a number or text"),
    "hard-space": ("a:\n\xa0\xa0b: 1", "line 2: .*typographic"),
    "hard-space-after-key": ("a: 1\nb:\xa02\nc: 3\nd: 4", "from line 2"),
    "hard-space-after-section": ("a:\xa0\n  b: 1", "Line 1 has the typographic space"),
    "cut-utf-16": ("a: 1\nb: 2".encode("utf-16")[:-1], "not valid UTF-16.* in line 2"),
    "curly": ("a: “x”", "typographic"),
    "cp1252": ("a: 1\nb: café".encode("cp1252"), "not valid UTF-8.* in line 2"),
    "binary": (b"a: 1\0", "not UTF-8"),
    "control": ("a: 1\n\x1a", "line 2: remove the control character"),
    "python": ("a: !!python/object/apply:os.getcwd []", "line 1: the tag !!python/object/apply:os.getcwd"),
    "tag": ("a: !!int x", "line 1: this is not a valid int"),
    "empty": ("# nothing", "is empty"),
    "list": ("- a", "holds a list"),
    "documents": ("a: 1\n---\nb: 2", "2 YAML documents"),
    "version": ("_version_: 3", "format version 3"),
    "sources": ("_version_: 2\n_sources_: {a: 1}", "_sources_ is not as LiBai wrote it"),
    "reference": ("_version_: 2\na: {_built_: c.py:a}", "a refers to c.py:a"),
    "import": ("a: {b: {_import_: math.tua}}", r"a\.b: .*Did you mean math\.tau"),
    "marker": ("a: {_tuple_: 1}", "_tuple_ alone, with a list"),
    "interpolation": ("a: {b: '${'}", r"c\.yaml: a\.b"),
    "deep-interpolation": ("a: '" + "${" * 500 + "b" + "}" * 500 + "'", "more than 32 interpolations"),
    "cycle": ("a: &x [*x]", "inside what it refers to"),
    "bomb": (BOMB, "at most 20000"),
    "deep": ("a: " + "[" * 100, "32 levels"),
    "deep-aliases": (TOWER, "32 levels"),
    "large": ("#" * (1 << 20) + "\n", "over 1 MiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(tmp_path, case):
    data, message = REFUSED[case]
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, data)


@pytest.mark.parametrize(
    "link",
    [
        "'" + "${s.@}" * 10 + "'",
        "'" + "${.@}" * 10 + "'",
        "'" + "${${name}[@]}" * 10 + "'",
        "'" + "${other.@}" * 10 + "'",
        "'" + "${oc.select:s.@,0}" * 10 + "'",
        "[" + "'${..@}', " * 10 + "]",
    ],
    ids=["absolute", "relative", "computed", "indirect", "selected", "lists"],
)
@pytest.mark.parametrize("first", ["ha", "''"])
def test_interpolations_that_multiply_are_refused(tmp_path, monkeypatch, link, first):
    monkeypatch.setattr("libai.config.expansion.MAX_NODES", 500)  # which is reached sooner

    def chain(length):
        lines = [f"  k{n + 1}: {link.replace('@', f'k{n}')}" for n in range(length)]
        return "\n".join(["name: s", "other: ${s}", "s:", f"  k0: {first}", *lines])

    assert str(OmegaConf.to_container(load(tmp_path, chain(2)), resolve=True)).count("ha") in (0, 222)
    with pytest.raises(ConfigError, match=r"c\.yaml: other takes .* past 500 values or 1 MiB"):
        load(tmp_path, chain(9))


def test_long_interpolations_are_refused_and_broken_or_escaped_ones_are_left(tmp_path):
    def chain(length):
        return "k0: 7\n" + "".join(f"k{n + 1}: ${{k{n}}}\n" for n in range(length))

    assert load(tmp_path, chain(32)).k32 == 7
    for text in chain(33), "a: ${b}\nb: ${a}", "a: {b: '${c}'}\nc: {d: '${a}'}":
        with pytest.raises(ConfigError, match="back to itself, or through more than 32"):
            load(tmp_path, text)
    with pytest.raises(ConfigError, match="c takes .* 1 MiB of text"):
        load(tmp_path, f"a: {'x' * 2000}\nb: {'${a}' * 30}\nc: {'${b}' * 30}")
    cfg = load(tmp_path, "a: \\${a}\nb: ${later}\nc: ${oc.env:NO_SUCH_VARIABLE,x}")
    assert (cfg.a, cfg.c, LazyConfig.apply_overrides(cfg, ["+later=1"]).b) == ("${a}", "x", 1)


def test_the_deepest_allowed_config_works(tmp_path):
    cfg = load(tmp_path, "a: " + "{a: " * 30 + "1" + "}" * 30)
    LazyConfig.save(cfg, tmp_path / "again.yaml")
    assert LazyConfig.load(tmp_path / "again.yaml") == cfg.copy()


def test_to_py():
    cfg = as_config({"train": {"lr": 0.1, "top": (1,)}, "model": LazyCall(Fraction)(numerator="x" * 90)})
    assert LazyConfig.to_py(cfg).splitlines() == [
        "cfg.model = fractions.Fraction(",
        f"    numerator='{'x' * 90}',",
        ")",
        "cfg.train.lr = 0.1",
        "cfg.train.top = (1,)",
    ]
