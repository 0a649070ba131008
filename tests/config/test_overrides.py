import contextlib
import http
import json
import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from libai.config import LazyCall, LazyConfig, instantiate
from libai.config.nodes import as_config
from libai.errors import ConfigError

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def adam(lr, betas=(0.9, 0.999), amsgrad=False):
    return "adam", lr, betas, amsgrad


def overridden(*overrides):
    run = dict(folder="out", steps=10, rate=0.5, on=True, free=None, late="???", files=["a"], ids={1: 2})
    run.update(root=Path("a"), status=http.HTTPStatus.OK, act=math.sin, mesh=dict(tensor_size=1, data_size=1))
    cfg = as_config(dict(run=run, optim=LazyCall(adam)(lr=0.1, betas=(0.9, 0.999)), sets=[dict(n=1)]))
    assert LazyConfig.apply_overrides(cfg, overrides) is cfg
    return cfg


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("run.folder=out/lr=0.1/model_final", "out/lr=0.1/model_final"),
        ("run.folder=输出/run #1", "输出/run #1"),
        ("run.folder=007", "007"),
        ("run.folder=1e-4", "1e-4"),
        ("run.folder=[old] a, b: it's", "[old] a, b: it's"),
        (r"run.folder=C:\new\x", r"C:\new\x"),
        ("run.folder=", ""),
        ("run.folder=none", "none"),
        ("run.folder='null'", "null"),
        ("run.folder=null", None),
        ("run.folder=[a b,2]", ["a b", 2]),
        ("run.folder=out/${run.steps}", "out/10"),
        (r"run.folder=out/\${x}", "out/${x}"),
        ("run.steps=1e4", 10000),
        ("run.steps=1_000", 1000),
        ("run.steps=010", 10),
        ("run.steps=0.5", 0.5),
        ("run.steps=None", None),
        ("run.steps='auto'", "auto"),
        ("run.rate=1e-4", 1e-4),
        ("run.rate=-inf", -math.inf),
        ("run.on=False", False),
        ("run.free=007", "007"),
        ("run.free=1e-4", 1e-4),
        ("run.free={a:1, b:[x,'2',(3,)]}", {"a": 1, "b": ["x", "2", (3,)]}),
        ("run.late=3", 3),
        ("run.files=[007,12]", ["007", "12"]),
        ("run.files=b", ["b"]),
        ("run.ids.1=3", 3),
        ("run.root=b/c", Path("b/c")),
        ("run.status=GONE", http.HTTPStatus.GONE),
        ("run.act=math.cos", math.cos),
        ("run.mesh={data_size:2}", {"tensor_size": 1, "data_size": 2}),
        ("optim.betas=[0.8, 0.9]", (0.8, 0.9)),
        ("optim.betas[1]=0.95", 0.95),
        ("optim.amsgrad=true", True),
        ("sets.0.n=2", 2),
        ("sets[-1].n=2", 2),
        ("+my_cfg.inner.size=3", 3),
        ("+run.free.a=1", 1),
        ("+run.steps=3", 3),
    ],
)
def test_values(override, expected):
    value = OmegaConf.select(overridden(override), override.partition("=")[0].lstrip("+"))
    value = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    assert repr(value) == repr(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.stps=3", r"no key run\.stps\. Did you mean run\.steps\? To add a new key, write \+run\.stps=3"),
        ("run.mesh.tensr_size=2", r"Did you mean run\.mesh\.tensor_size\?"),
        ("run.mesh={tensr_size:2}", r"Did you mean run\.mesh\.tensor_size\?"),
        ("rnu.steps=2", r"Did you mean run\.steps\?"),
        ("run.lr=2", r"Did you mean optim\.lr\?"),
        ("optim.amsgard=true", r"not a parameter of .*adam\. Did you mean optim\.amsgrad\?"),
        ("optim._target_=math.sqr", r"optim\._target_: .*math\.sqrt"),
        ("sets.1.n=2", "list of length 1"),
        ("run.steps=1O", "write a number"),
        ("run.rate=0,5", "write a number"),
        ("run.on=no", "write true or false"),
        ("optim.betas=0.8,0.9", r"write \(a,b\)"),
        ("run.files=[a,b", r"write \[a,b\]"),
        ("run.mesh=2", "is a section"),
        ("run.status=FINE", "takes one of .*OK"),
        ("run.folder=a${", r"write \\\$\{"),
        ("run.folder=${HOME}/a", r"HOME.*write \\\$\{"),
        ("run.steps", "not an override"),
        ("run..steps=1", "not an override"),
        ("=1", "not an override"),
    ],
)
def test_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        overridden(override)


def test_error_types_of_the_original():
    with pytest.raises(KeyError, match="run.steps is 10, which has no keys"):
        overridden("run.steps.x=1")
    with pytest.raises(NotImplementedError, match="cannot delete"):
        overridden("~run.steps")


def test_an_interpolation_to_text_does_not_make_its_replacement_text():
    cfg = as_config(
        dict(name="a", x="${name}", y="${name}", z="${name}", train=dict(output_dir="out/${name}"))
    )
    LazyConfig.apply_overrides(cfg, ["x=123", "y=b", "z='7'", "train.output_dir=2024"])
    assert (cfg.x, cfg.y, cfg.z, cfg.train.output_dir) == (123, "b", "7", "2024")


def test_a_tuple_stays_a_tuple():
    assert instantiate(overridden("optim.betas.0=0.8").optim)[2] == (0.8, 0.999)


def test_an_interpolation_may_name_a_later_override():
    assert overridden("run.steps=${mine.n}", "+mine.n=4").run.steps == 4


@pytest.mark.parametrize("together", [False, True])
def test_a_new_target_drops_what_only_the_old_one_takes(project, caplog, together):
    project("optimizers.py", "def sgd(lr, momentum=0.0): return lr, momentum")
    apart = ["optim._target_=optimizers.sgd", "optim.momentum=0.9"]
    cfg = overridden(*(["optim={momentum:0.9,_target_:optimizers.sgd}"] if together else apart))
    assert instantiate(cfg.optim) == (0.1, 0.9)
    assert "does not take optim.betas" in caplog.text


words = st.text("ab 0,:[]{}'#=输", max_size=6)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@quick
@given(value=json_values, separators=st.sampled_from([(",", ":"), (", ", ": ")]))
def test_json_and_python_literals_mean_what_they_say(value, separators):
    for text in (json.dumps(value, ensure_ascii=False, separators=separators), repr(value)):
        cfg = LazyConfig.apply_overrides(as_config({"a": None}), [f"a={text}"])
        assert repr(OmegaConf.to_container(cfg)["a"]) == repr(value)


@quick
@given(name=st.text(max_size=12).filter(lambda text: "${" not in text))
def test_any_path_is_literal(name):
    assert LazyConfig.apply_overrides(as_config({"a": "x"}), [f"a=out/{name}"]).a == f"out/{name}"


PIECES = [
    *"=.,:[]{}()'\"\\+~ 0-",
    "${",
    "run",
    "optim",
    "sets",
    "betas",
    "mesh",
    "free",
    "_target_",
    "???",
    "1e9",
]
noise = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
KEYS = ["run", "run.free", "+run.ids", "run.act", "optim.betas", "+optim.betas.0", "optim._target_", "sets.0"]


@quick
@given(key=st.sampled_from(KEYS) | noise, value=noise)
def test_noise_is_applied_or_refused_with_a_message(key, value):
    with contextlib.suppress(ConfigError):
        assert set(overridden(f"{key}={value}")) >= {"run", "optim", "sets"}
