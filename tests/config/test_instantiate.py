import dataclasses
import functools
import traceback
from argparse import Namespace
from fractions import Fraction

import pytest
from omegaconf import DictConfig, ListConfig, OmegaConf

from libai.config import LazyCall, configurable, default_argument_parser, instantiate, try_get_key
from libai.config.instantiate import dump_dataclass
from libai.config.lazy import locate
from libai.errors import ConfigError, DataError


@dataclasses.dataclass
class Shape:
    width: int
    inner: object = None


def layer(width, depth=1):
    return width, depth


def test_builds_depth_first_and_leaves_the_config_alone():
    half = LazyCall("fractions.Fraction")(numerator=1, denominator="${count}")
    call = LazyCall(Namespace)(one=half, many=[half, 3], pair=(half, 2), options={"lazy": half})
    cfg = DictConfig({"count": 2, "call": call})
    built = instantiate(cfg.call, extra=half.copy() | {"denominator": 4})
    assert (built.one, built.extra) == (Fraction(1, 2), Fraction(1, 4))
    assert isinstance(built.many, ListConfig) and list(built.many) == [Fraction(1, 2), 3]
    assert type(built.pair) is tuple and built.pair == (Fraction(1, 2), 2)
    assert built.options is cfg.call.options and built.options.lazy.denominator == 2
    assert "extra" not in cfg.call


def test_lists_keep_built_objects_and_interpolations():
    items = [LazyCall(Shape)(width=1), LazyCall(dict)(a=1), {"n": "${n}"}, r"\${n}"]
    built = instantiate(DictConfig({"n": 5, "items_": items}).items_)
    assert built[0] == Shape(1) and type(built[1]) is dict and built[2].n == 5 and built[3] == "${n}"
    assert instantiate([LazyCall(layer)(width=1), None]) == [(1, 1), None]


@pytest.mark.parametrize("as_key", [True, False])
def test_not_recursive(as_key):
    flag = {"_recursive_": False}
    cfg = LazyCall(Namespace)(child=LazyCall(layer)(width=2), **(flag if as_key else {}))
    built = instantiate(cfg, **({} if as_key else flag))
    assert list(vars(built)) == ["child"] and instantiate(built.child) == (2, 1)


def test_keywords_replace_values_and_merge_into_mappings():
    cfg = LazyCall(Namespace)(cfg="???", child=LazyCall(layer)(width=2), late="???")
    built = instantiate(cfg, cfg=1, child={"depth": 3}, late={"a": 1})
    assert vars(built) == {"cfg": 1, "child": (2, 3), "late": {"a": 1}}


def test_a_target_may_be_lazy():
    maker = LazyCall(lambda depth: functools.partial(layer, depth=depth))(depth=7)
    assert instantiate(LazyCall(maker)(width=1)) == (1, 7)


def test_dataclasses():
    assert instantiate(LazyCall(dataclasses.make_dataclass("Local", ["a"]))(a=1)).a == 1
    shape = Shape(1, [Shape(2)])
    assert instantiate(dump_dataclass(shape)) == shape


def test_lazy_call_refuses_bad_use():
    with pytest.raises(TypeError, match="callable"):
        LazyCall(3)
    with pytest.raises(TypeError, match="keywords only"):
        LazyCall(layer)(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (LazyCall(layer)(width=1, dept=2), r"model\.head\.dept is not a parameter .* nearest is depth"),
        (LazyCall(layer)(depth=2), r"needs a value for model\.head\.width"),
        (LazyCall(layer)(width="${nowhere}"), r"model\.head\.width: .*nowhere"),
        (LazyCall(layer)(width="???"), r"model\.head\.width: Missing"),
        (LazyCall("fractions.Fracton")(), r"model\.head\._target_: .* Did you mean fractions\.Fraction"),
        (LazyCall("no_such_module.Net")(), "no module no_such_module"),
        (LazyCall("math.pi")(), "cannot be called"),
    ],
)
def test_mistakes_name_the_key(call, message):
    cfg = DictConfig({"model": LazyCall(Namespace)(head=call)})
    with pytest.raises(ConfigError, match=message):
        instantiate(cfg.model)


@pytest.mark.parametrize(
    "error", [DataError("empty"), TypeError("f() got an unexpected keyword argument 'x'")]
)
def test_errors_inside_a_target_pass_through(error):
    def users_code(x):
        raise error

    with pytest.raises(type(error)) as caught:
        instantiate(LazyCall(Namespace)(child=LazyCall(users_code)(x=1)))
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "users_code"


def test_locate_does_not_hide_a_broken_module(project):
    project("broken_net.py", "import absent_dependency")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        locate("broken_net.Net")
    assert locate("libai.config.instantiate.dump_dataclass") is dump_dataclass
    assert locate("libai.config.instantiate") is instantiate


class Net:
    @configurable
    def __init__(self, width, depth=1):
        self.size = width, depth

    @classmethod
    def from_config(cls, cfg, scale=1):
        return {"width": cfg.width * scale, "depth": 2}


def test_configurable():
    cfg = OmegaConf.create({"width": 3})
    assert Net(5).size == (5, 1)
    assert Net(cfg).size == Net(cfg=cfg).size == instantiate(LazyCall(Net)(cfg=cfg)).size == (3, 2)
    assert Net(cfg, scale=2, depth=9).size == (6, 9)
    function = configurable(from_config=lambda config: {"width": config.width})(layer)
    assert function(cfg=cfg, depth=4) == (3, 4) and function(1) == (1, 1)
    with pytest.raises(ConfigError, match="Net.from_config.*width"):
        Net(OmegaConf.create({}))
    with pytest.raises(TypeError, match="__init__"):
        configurable(layer)


def test_try_get_key():
    cfg = OmegaConf.create({"a": {"b": 0, "none": None}})
    assert try_get_key(cfg, "x.y", "a.b.c", "a.b", default=5) == 0
    assert try_get_key(cfg, "a.none", default=5) is None
    assert try_get_key(cfg, "a.c", default=5) == 5


def test_flags_may_stand_among_the_overrides():
    parser = default_argument_parser()
    parser.add_argument("--mine", type=int)
    args = parser.parse_args(["a=1", "--config-file", "c.py", "+b=-2", "--resume", "--mine", "3", "c=x y"])
    assert (args.config_file, args.opts, args.mine) == ("c.py", ["a=1", "+b=-2", "c=x y"], 3)
    assert (args.resume, args.eval_only, args.fast_dev_run) == (True, False, False)
    assert parser.parse_args([]).opts == []
    with pytest.raises(SystemExit):
        parser.parse_args(["a=1", "--resum-it"])
