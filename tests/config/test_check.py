import pytest
from omegaconf import OmegaConf

from libai.config import LazyCall, LazyConfig, get_config, instantiate
from libai.config.check import check_config, with_defaults
from libai.errors import ConfigError

RECIPE = """
    from configs.common.data.text import corpus, dataloader, tokenization
    from configs.common.models.gpt import pretrain_model as model
    from configs.common.models.graph import graph
    from configs.common.optim import optim
    from configs.common.train import train
    my_cfg = dict(train_itr=1)
    train.my_own_setting = 1
"""


@pytest.fixture
def cfg(project):
    return LazyConfig.load(project("c.py", RECIPE))


def test_a_sound_config_has_no_warnings_as_python_or_yaml(cfg):
    cfg.train.resume = False
    cfg.train.dist.num_nodes = 1
    assert check_config(cfg) == []
    LazyConfig.save(cfg, "saved.yaml")
    assert check_config(LazyConfig.load("saved.yaml")) == []


def test_near_misses(cfg):
    misses = {
        "train.train_itr": "train.train_iter",
        "train.dist.tensor_paralel_size": "train.dist.tensor_parallel_size",
        "train.scheduler.alpah": "train.scheduler.alpha",
        "graph.enable": "graph.enabled",
        "optim.weight_decy": "optim.weight_decay",
        "model.cfg.hidden_layer": "model.cfg.hidden_layers",
        "dataloader.tests": "dataloader.test",
        "lr_sheduler": "lr_scheduler",
    }
    for key in misses:
        OmegaConf.update(cfg, key, 1)
    warnings = check_config(cfg)
    assert {warning.split()[0]: warning.split()[-1].rstrip("?") for warning in warnings} == misses


def test_numbers_in_quotes_are_refused_in_one_message(cfg, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    quoted = {
        "optim.lr": "0.003",
        "optim.betas": [0.9, "0.95"],
        "optim.params.clip_grad_max_norm": "1",
        "graph.enabled": "false",
        "train.amp.enabled": "no",
        "train.global_batch_size": "32",
        "train.scheduler.alpha": "1e-2",
        "train.seed": "${oc.env:SEED}",
        "model.cfg.hidden_layers": "2",
        "model.cfg.hidden_size": "${my_cfg.train_itr}",
        "tokenization.append_eod": "False",
    }
    texts = {"train.output_dir": "2024", "train.wandb.name": "1", "corpus.path": "7", "my_cfg.train_itr": "8"}
    for key, value in (quoted | texts).items():
        OmegaConf.update(cfg, key, value, merge=False)
    LazyConfig.save(cfg, "quoted.yaml")
    with pytest.raises(ConfigError, match="text where a number") as caught:
        check_config(LazyConfig.load("quoted.yaml"))
    named = {line.split()[0]: line for line in str(caught.value).splitlines()[1:]}
    assert {key.removesuffix(".1") for key in named} == set(quoted)
    assert "oc.decode" in named["train.seed"] and "from ${my_cfg.train_itr}" in named["model.cfg.hidden_size"]


def test_a_quoted_number_that_only_the_target_can_notice_is_named():
    cfg = OmegaConf.create({"part": LazyCall(lambda size: size + 1)(size="3")}, flags={"allow_objects": True})
    with pytest.raises(ConfigError, match="part.size is the text '3'"):
        instantiate(cfg.part)


def test_missing_sections_are_named(cfg):
    cfg.optimizer = cfg.pop("optim")
    cfg.graph = None
    with pytest.raises(ConfigError, match="(?s)no section optim, graph.*rename optimizer.*import graph"):
        check_config(cfg)
    assert check_config(cfg, required=("model",)) == []


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("train.train_itr=3", "train.train_iter"),
        ("train.dist.tensor_paralel_size=2", "train.dist.tensor_parallel_size"),
        ("model.cfg.hiden_size=8", "model.cfg.hidden_size"),
    ],
)
def test_misspelt_overrides_of_shipped_keys(cfg, override, meant):
    with pytest.raises(ConfigError, match=f"Did you mean {meant}"):
        LazyConfig.apply_overrides(cfg, [override])


def test_shipped_keys_can_be_overridden_in_a_config_that_lacks_them():
    cfg = OmegaConf.create({"train": {}})
    overrides = ["train.output_dir=007", "train.dist.device_type=cpu", "train.scheduler.alpha=0.5"]
    train = LazyConfig.apply_overrides(cfg, overrides).train
    assert (train.output_dir, train.dist, train.scheduler.alpha) == ("007", {"device_type": "cpu"}, 0.5)
    assert train.scheduler._target_ == get_config("common/train.py").train.scheduler._target_


def test_sgd_by_override(cfg):
    from libai.runtime import flow, nn

    LazyConfig.apply_overrides(cfg, ["optim._target_=oneflow.optim.SGD", "optim.momentum=0.9"])
    optimizer = instantiate(cfg.optim, params=[nn.Parameter(flow.ones(1))])
    assert type(optimizer) is flow.optim.SGD and optimizer.param_groups[0]["momentum"] == 0.9


def test_defaults_fill_gaps_and_leave_the_users_choices():
    train = dict(seed=7, dist=dict(tensor_parallel_size=2), scheduler=LazyCall(dict)(a=1), evaluation={})
    cfg = with_defaults(OmegaConf.create(dict(train=train, graph=dict(enabled=False))))
    shipped = get_config("common/train.py").train
    assert cfg.train.keys() == shipped.keys() and cfg.train.dist.keys() == shipped.dist.keys()
    assert (cfg.train.seed, cfg.train.dist.tensor_parallel_size, cfg.graph.enabled) == (7, 2, False)
    assert (
        cfg.train.scheduler == {"_target_": "builtins.dict", "a": 1}
        and cfg.train.evaluation == shipped.evaluation
    )
    assert "train_graph" in cfg.graph
    cfg.train.checkpointer.period = 1
    # A config from before train.random_by_sample keeps the random numbers that it had.
    assert with_defaults(OmegaConf.create({"train": {}})).train == {**shipped, "random_by_sample": False}
