"""Parts of the models that projects written for the original LiBai use."""

import logging

import numpy as np
import pytest

from libai import layers, models, parallel
from libai.layers.conv import Conv1D
from libai.models.t5_model import T5Loss
from libai.models.utils import GraphBase
from libai.runtime import flow, nn
from tests.layers.numpy_layers import placed, token_losses
from tests.logs import logged
from tests.models.test_models import BERT, IDS, MASK, VIT, assert_close, built


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_a_subclass_can_run_the_blocks_with_berts_extended_mask(dtype):
    model = built(models.BertModel, BERT, initializer_range=0.3)
    mask = model.extended_attn_mask(placed(MASK.astype(dtype)))
    assert parallel.tton(mask).tolist() == [[np.outer(row, row).tolist()] for row in MASK]
    x = model.embeddings(placed(IDS))
    for layer in model.encoders:
        x = layer(x, mask)
    own, stock = parallel.tton(model.final_layernorm(x)), parallel.tton(model(placed(IDS), placed(MASK))[0])
    assert_close(own[MASK == 1], stock[MASK == 1])


def test_bert_uses_a_replaced_extended_mask():
    class Causal(nn.Module):
        def forward(self, mask):
            return mask.reshape(2, 1, 1, 5) * placed(np.tri(5, dtype=np.int64))

    model = built(models.BertModel, BERT, initializer_range=0.3)
    expected = parallel.tton(model(placed(IDS), placed(np.stack([np.tri(5)] * 2)))[0])
    model.extended_attn_mask = Causal()
    assert_close(parallel.tton(model(placed(IDS))[0]), expected)


def test_a_bert_classifier_takes_the_batches_of_pre_training():
    model, order = (
        built(models.BertForClassification, BERT, num_labels=2, initializer_range=0.3),
        np.array([1, 0]),
    )
    expected = parallel.tton(model(placed(IDS), labels=placed(order))["cls_loss"])
    batch = dict(
        input_ids=placed(IDS), ns_labels=placed(order), lm_labels=placed(IDS), loss_mask=placed(MASK)
    )
    with logged(logging.WARNING) as warnings:
        for run in model, GraphBase(model, is_train=False):
            assert_close(parallel.tton(run(**batch)["cls_loss"]), expected)
    assert len(warnings) == 1 and "ignores these fields of the batch: lm_labels, loss_mask" in warnings[0]
    batch["ns_labels"] = placed(1 - order)
    assert_close(parallel.tton(model(**batch, labels=placed(order))["cls_loss"]), expected)


def test_the_loss_of_t5_is_weighted_by_its_mask():
    logits, weights = np.random.default_rng(0).normal(size=(2, 5, 11)), MASK * np.array([[1.0], [3.0]])
    (name, loss), *others = T5Loss()(placed(logits), placed(IDS), placed(weights)).items()
    assert (name, others) == ("masked_lm_loss", [])
    assert_close(parallel.tton(loss), np.average(token_losses(logits, IDS), weights=weights))


def test_a_vit_starts_added_layers_again():
    model = built(models.VisionTransformer, VIT)
    model.own, model.plain = layers.Linear(100, 100), nn.Sequential(nn.Linear(100, 100), nn.LayerNorm(100))
    for parameter in model.parameters():
        parameter.data = flow.ones_like(parameter) * 5
    model.apply(model._init_weights)
    values = {name: p.numpy() for name, p in model.named_parameters()}
    for name in "own", "plain.0":
        assert (
            values[f"{name}.weight"].std() == pytest.approx(0.02, rel=0.05)
            and not values[f"{name}.bias"].any()
        )
    for name in "norm", "plain.1":
        assert (values[f"{name}.weight"] == 1).all() and not values[f"{name}.bias"].any()
    assert model.no_weight_decay() == {"pos_embed", "cls_token"}
    assert all((values[name] == 5).all() for name in model.no_weight_decay())


def test_conv1d_has_its_original_path():
    assert Conv1D is layers.Conv1D
