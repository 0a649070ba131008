"""Fused kernels stand in for our own modules only. A part that a user replaced or hooked still runs."""

import logging

import numpy as np
import pytest

from libai import layers, models
from libai.config import get_config
from libai.models import build_model
from libai.models.utils import GraphBase
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from tests.logs import logged
from tests.models.test_models import BERT, FLAN, GPT, IMAGES, LLAMA, VIT, built

IDS = np.random.default_rng(0).integers(11, size=(2, 6))


def placed(array):
    return dist.convert_to_distributed_default_setting(flow.tensor(array))


@pytest.fixture
def model():
    dist.setup_dist_util({})
    config = get_config("common/models/gpt.py").pretrain_model
    config.cfg.update(
        hidden_layers=1, hidden_size=12, ffn_hidden_size=8, vocab_size=11, initializer_range=0.5
    )
    return build_model(config)


def scores(model):
    return dist.tton(model(placed(IDS))["prediction_scores"]).astype("d")


def test_the_loss_is_that_of_a_users_head(model):
    class Sharper(layers.LMLogits):
        def forward(self, x, weight):
            return layers.LMLogits.forward(self, x, weight) * 3

    logits = 3 * scores(model)
    expected = (
        np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, IDS[..., None], -1)[..., 0]
    ).mean()
    model.GPT_model.lm_head = Sharper(11)
    assert dist.tton(model(placed(IDS), placed(IDS))["lm_loss"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("how", ["hook", "dropout"])
def test_a_branch_can_be_silenced(model, how):
    class Silent(layers.Dropout):
        def forward(self, x):
            return x * 0

    mlp = model.GPT_model.transformer.layers[0].mlp
    weight = mlp.dense_4h_to_h.weight
    mlp.dense_4h_to_h.weight = nn.Parameter(weight.detach() * 0)
    expected, mlp.dense_4h_to_h.weight = scores(model), weight
    if how == "hook":
        mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    else:
        mlp.dropout = Silent(0.0)
    np.testing.assert_allclose(scores(model), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "cfg", "fields"),
    [
        (models.GPTForPreTraining, GPT, "input_ids labels"),
        (models.LlamaForCausalLM, LLAMA, "input_ids labels"),
        (models.BertForPreTraining, BERT, "input_ids lm_labels ns_labels"),
        (models.BertForClassification, dict(BERT, num_labels=2), "input_ids"),
        (models.RobertaForPreTraining, BERT, "input_ids lm_labels"),
        (models.T5ForPreTraining, FLAN, "encoder_input_ids decoder_input_ids lm_labels"),
        (models.T5ForPreTraining, BERT, "encoder_input_ids decoder_input_ids"),
        (models.VisionTransformer, VIT, "images"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_hook_on_any_part_runs_and_an_idle_one_changes_nothing(kind, cfg, fields):
    dist.setup_dist_util({})
    values = dict(images=IMAGES.astype("f"), ns_labels=np.array([1, 0]))
    inputs = {name: placed(values.get(name, IDS)) for name in fields.split()}
    model = built(kind, cfg)
    expected = {key: dist.tton(value) for key, value in model(**inputs).items()}
    for name, part in model.named_modules():
        if not isinstance(part, nn.ModuleList):
            calls = []
            part.register_forward_hook(lambda *_, calls=calls: calls.append(1))
            found = model(**inputs)
            part._forward_hooks.clear()
            assert calls, name
            for key, value in expected.items():
                np.testing.assert_allclose(dist.tton(found[key]), value, atol=1e-5, err_msg=name)


def test_a_graph_runs_the_hooks(model):
    without = scores(model)
    model.GPT_model.transformer.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    with logged(logging.WARNING) as warnings:
        found = GraphBase(model, is_train=False)(input_ids=placed(IDS))["prediction_scores"]
    np.testing.assert_allclose(dist.tton(found), scores(model), atol=1e-5)
    assert not warnings and np.abs(scores(model) - without).max() > 0.1


def test_positions_follow_the_cache(model):
    body, cache = model.GPT_model, {}
    body.hidden_states(placed(IDS[:, :4]), cache=cache)
    later = dist.tton(body.hidden_states(placed(IDS[:, 4:]), cache=cache))
    np.testing.assert_allclose(later, dist.tton(body.hidden_states(placed(IDS)))[:, 4:], atol=1e-5)
