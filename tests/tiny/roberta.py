"""A RoBERTa classifier."""

from configs.common.models.roberta import cfg
from libai.config import LazyCall
from libai.models import RobertaForClassification
from tests.tiny.fields import use_fields

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

cfg.update(
    hidden_layers=2,
    num_labels=2,
    vocab_size=65,
    hidden_size=16,
    num_attention_heads=4,
    intermediate_size=24,
    initializer_range=0.2,
    max_position_embeddings=12,
    hidden_dropout_prob="${dropout.p}",
    attention_probs_dropout_prob="${dropout.p}",
)
model = LazyCall(RobertaForClassification)(cfg=cfg)
train.evaluation.eval_metric = "cls_loss"
use_fields(dataloader, "input_ids=ids attention_mask=mask labels=label")
