import logging

import pytest

from libai.config import LazyCall
from libai.errors import ConfigError, ModelError
from libai.layers import LayerNorm, RMSLayerNorm
from libai.optim import build_optimizer, get_default_optimizer_params
from libai.optim.build import _expand_param_groups, reduce_param_groups
from libai.runtime import flow, nn
from tests.logs import logged


def options_by_name(model, **arguments):
    names = {id(param): name for name, param in model.named_parameters()}
    groups = get_default_optimizer_params(model, **arguments)
    return [([names[id(param)] for param in group.pop("params")], group) for group in groups]


def test_groups_follow_the_model_and_the_order_of_precedence():
    model = nn.Sequential(
        nn.Linear(2, 2), LayerNorm(2), RMSLayerNorm(2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2)
    )
    model[4].weight = model[0].weight
    model[5].bias.requires_grad = False
    overrides = {"5.weight": {"lr": 3.0}, "weight": {"lr": 2.0}}
    found = options_by_name(
        model,
        base_lr=1.0,
        weight_decay=0.1,
        weight_decay_norm=0.2,
        weight_decay_bias=0.0,
        overrides=overrides,
    )
    assert found == [
        (["0.weight"], {"lr": 2.0, "weight_decay": 0.1}),
        (["0.bias", "1.bias", "3.bias", "4.bias"], {"lr": 1.0, "weight_decay": 0.0}),
        (["1.weight", "2.weight", "3.weight"], {"lr": 2.0, "weight_decay": 0.2}),
        (["5.weight"], {"lr": 3.0, "weight_decay": 0.1}),
    ]


def test_clipping_is_never_silently_off():
    model = nn.Linear(2, 2)
    assert options_by_name(model, clip_grad_max_norm=1)[0][1] == {
        "clip_grad_max_norm": 1.0,
        "clip_grad_norm_type": 2.0,
    }
    with logged(logging.WARNING) as warnings:
        assert options_by_name(model, clip_grad_norm_type=2.0)[0][1] == {}
    assert "not clipped" in warnings[0]
    with pytest.raises(ConfigError, match="clip_grad_max_norm"):
        get_default_optimizer_params(model, clip_grad_max_norm=0)


def test_mistakes_are_named():
    with logged(logging.WARNING) as warnings:
        groups = options_by_name(nn.Linear(2, 2), overrides={"bais": {"lr": 1.0}, "bias": {"lr": 2.0}})
    assert "['bais']" in warnings[0] and "['bias', 'weight']" in warnings[0]
    assert groups == [(["weight"], {}), (["bias"], {"lr": 2.0})]
    with pytest.raises(ModelError, match="nothing to train"):
        get_default_optimizer_params(nn.ReLU())
    params = LazyCall(get_default_optimizer_params)(overrides={"bias": {"learning_rate": 1.0}})
    with logged(logging.WARNING) as warnings:
        build_optimizer(LazyCall(flow.optim.SGD)(params=params), nn.Linear(2, 2))
    assert "learning_rate" in warnings[0]


def test_expanding_and_merging():
    a, b, c = "abc"
    groups = [{"params": [a, b, c], "lr": 1, "betas": [0.9, 0.99]}, {"params": [b], "lr": 2}]
    assert [(g["params"], g["lr"]) for g in _expand_param_groups(groups)] == [([a], 1), ([b], 2), ([c], 1)]
    assert reduce_param_groups(groups) == [
        {"params": [a, c], "lr": 1, "betas": [0.9, 0.99]},
        {"params": [b], "lr": 2, "betas": [0.9, 0.99]},
    ]


def test_the_built_optimizer_updates_the_model_and_leaves_the_config_alone():
    model = nn.Linear(1, 1)
    for param in model.parameters():
        nn.init.ones_(param)
    params = LazyCall(get_default_optimizer_params)(weight_decay_bias=0.0)
    cfg = LazyCall(flow.optim.AdamW)(params=params, lr=0.5, weight_decay=0.5, betas=(0.9, 0.99))
    before = repr(cfg)
    optimizer = build_optimizer(cfg, model)
    (0 * model(flow.ones(1, 1))).sum().backward()
    optimizer.step()
    assert (model.weight.item(), model.bias.item()) == (0.75, 1.0)
    assert repr(cfg) == before
