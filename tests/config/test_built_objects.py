"""What has no import path is saved by reference to a copy of the config's source."""

import copy
import logging
import shutil
import traceback
from pathlib import Path

import pytest
import yaml

from libai.config import LazyConfig, instantiate
from libai.config.compare import differing, read_flat
from tests.logs import logged
from tests.runs import GPT_SGD, column, train

MANY_KINDS = """
    import collections, dataclasses, enum, fractions, functools
    import numpy as np
    from libai.config import LazyCall

    SCALE = 3

    class Mode(enum.Enum):
        fast = 1

    @dataclasses.dataclass
    class Net:
        act: object
        parts: list

    class Adder:
        def __init__(self, amount):
            self.amount, self.tags = amount, {"a", "b", "c"}
        def __call__(self, x):
            return x + self.amount

    def maker(n):
        return lambda x: x ** n

    def fail():
        raise ValueError("the old line")

    shared = Adder(5)
    model = LazyCall(Net)(act=lambda x: SCALE * x, parts=[shared, maker(2), functools.partial(pow, 2), shared])
    more = {
        "mode": Mode.fast, "half": fractions.Fraction(1, 2), "set": {1}, "array": np.arange(3), "fail": fail,
        "a.b": range(2), "a": {"b": range(3)}, "pair": (Adder(1).__call__, Adder),
    }
"""


def results(cfg):
    net, more = instantiate(cfg.model), cfg.more
    assert net.parts[0] is net.parts[3]
    calls = [net.act(2), *(part(3) for part in net.parts), more.pair[0](1), more.pair[1](2)(2)]
    return calls, more.mode.name, more.half, more.set, more.array.tolist(), more["a.b"], more.a.b


def test_objects_of_many_kinds_outlive_an_edit_of_the_config(project):
    cfg = copy.deepcopy(LazyConfig.load(project("c.py", MANY_KINDS)))
    expected = results(cfg)
    assert expected[0] == [6, 8, 9, 8, 8, 2, 4]
    LazyConfig.save(cfg, "saved.yaml")
    plain = yaml.safe_load(Path("saved.yaml").read_text())
    assert plain["_version_"] == 2 and plain["model"]["act"] == {"_built_": "c.py:model.act"}

    project("c.py", MANY_KINDS.replace("SCALE = 3", "SCALE = 4").replace("the old", "a new"))
    with logged(logging.WARNING) as warnings:
        again = LazyConfig.load("saved.yaml")
    assert results(again) == expected and not warnings
    with pytest.raises(ValueError) as caught:
        again.more.fail()
    assert "the old line" in traceback.extract_tb(caught.tb)[-1].line

    LazyConfig.save(again, "again.yaml")
    assert Path("again.yaml").read_text() == Path("saved.yaml").read_text()
    LazyConfig.save(LazyConfig.load("c.py"), "edited.yaml")
    assert list(differing(*(read_flat(Path(name)) for name in ("saved.yaml", "edited.yaml")))) == [
        "_sources_.c.py"
    ]


def test_every_config_that_it_inherits_from_is_kept(project):
    project("mine/near.py", "near = dict(f=lambda: 'relative')")
    project("mine/loaded.py", "loaded = dict(f=lambda: 'loaded')")
    project("mine/far.py", "far = dict(f=lambda: 'absolute')")
    project("configs/own/base.py", "base = dict(f=lambda: 'configs')")
    source = """
        from configs.common.models.graph import graph
        from configs.own.base import base
        from libai.config import LazyConfig
        from mine.far import far
        from .near import near
        loaded = LazyConfig.load_rel("loaded.py", "loaded")
    """
    LazyConfig.save(LazyConfig.load(project("mine/c.py", source)), "saved.yaml")
    shutil.rmtree("mine")
    shutil.rmtree("configs")
    cfg = LazyConfig.load("saved.yaml")
    found = [cfg[name].f() for name in ("near", "loaded", "far", "base")]
    assert found == ["relative", "loaded", "absolute", "configs"]


def test_objects_may_be_moved_overridden_and_taken_from_two_configs(project):
    cfg = LazyConfig.load(project("a/c.py", "one = dict(f=lambda: 1, g=lambda: 2, h=lambda: 3)"))
    cfg.two = LazyConfig.load(project("b/c.py", "one = dict(f=lambda: 4)"), "one")
    cfg.one.f, cfg.one.g = cfg.one.g, cfg.one.f
    LazyConfig.save(LazyConfig.apply_overrides(cfg, ["one.h=builtins.int"]), "saved.yaml")
    cfg = LazyConfig.load("saved.yaml")
    assert [cfg.one.f(), cfg.one.g(), cfg.one.h(), cfg.two.f()] == [2, 1, 0, 4]


def test_a_dataclass_that_is_called_stays_callable(project):
    source = """
        import dataclasses, typing
        from libai.config import LazyCall
        @dataclasses.dataclass(frozen=True)
        class Collator:
            pad: int
            finish: typing.Callable = abs
            def __call__(self, x):
                return self.finish(x + self.pad)
        loader = LazyCall(dict)(given=Collator(1, lambda x: -x))
        loader.assigned = [Collator(2)]
    """
    cfg = LazyConfig.apply_overrides(LazyConfig.load(project("c.py", source)), ["loader.given.pad=3"])
    LazyConfig.save(cfg, "saved.yaml")
    for each in cfg, LazyConfig.load("saved.yaml"):
        built = instantiate(each.loader)
        assert (built["given"](1), built["assigned"][0](1)) == (-4, 3)


@pytest.mark.parametrize(
    "built", ["lambda: SIZE", "functools.partial(max, SIZE)", "Holder(SIZE)", "np.full(2, SIZE)", "Holder"]
)
def test_an_object_that_comes_out_differently_is_named(project, monkeypatch, built):
    source = f"""
        import functools, os, numpy as np
        SIZE = int(os.environ["SIZE"])
        class Holder:
            def __init__(self, size=SIZE):
                self.size = size
        part = dict(same=lambda: 1, other={built})
    """
    monkeypatch.setenv("SIZE", "1")
    LazyConfig.save(LazyConfig.load(project("c.py", source)), "saved.yaml")
    monkeypatch.setenv("SIZE", "2")
    with logged(logging.WARNING) as warnings:
        LazyConfig.load("saved.yaml")
    assert len(warnings) == 1 and "builds part.other with other values" in warnings[0]


RUN = f"""
    import functools
    from libai.config import LazyCall, LazyConfig
    from libai.runtime import flow, nn
    from tests.tiny.classifier import Points

    globals().update(LazyConfig.load({str(GPT_SGD)!r}).items())

    class Net(nn.Module):
        def __init__(self, first, norm, act, loss):
            super().__init__()
            self.first, self.norm, self.act, self.loss = first, norm(3), act, loss

        def forward(self, x, labels):
            return dict(loss=self.loss(self.norm(self.act(self.first(x))), labels))

    model = LazyCall(Net)(
        first=nn.Linear(4, 3),
        norm=functools.partial(nn.LayerNorm, eps=0.5),
        act=lambda x: 2 * flow.tanh(x),
        loss=nn.CrossEntropyLoss(),
    )
    dataloader.train.dataset = Points()
    dataloader.test = []
"""


def test_the_saved_yaml_repeats_a_run_on_other_ranks_after_the_config_was_edited(project, tmp_path):
    config = project("c.py", RUN)
    train(tmp_path / "first", "train.train_iter=4", "graph.enabled=False", config=tmp_path / config)
    project("c.py", RUN.replace("2 *", "3 *"))
    done = train(tmp_path / "again", ranks=2, config=tmp_path / "first" / "config.yaml")
    losses = column(tmp_path / "first")
    assert len(set(losses)) == 4 and column(tmp_path / "again") == pytest.approx(losses, rel=1e-5)
    assert "other values" not in done.stdout
