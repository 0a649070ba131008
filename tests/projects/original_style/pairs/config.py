"""Fine-tunes BERT. The data sets hold copies of the lazy tokenizer, which no override reaches."""

from omegaconf import OmegaConf

from configs.common.data.bert_dataset import tokenization
from configs.common.models.bert import cfg as bert_cfg
from configs.common.models.graph import graph  # noqa: F401
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data.build import build_nlp_test_loader, build_nlp_train_loader
from tests.projects.original_style.pairs.task import Margins, PairClassifier, QuestionPairs, WordTokenizer

tokenization.tokenizer = LazyCall(WordTokenizer)(vocab_file="/the/authors/own/vocab.txt", lower_case=True)
tokenization.append_eod = False
tokenization.make_vocab_size_divisible_by = 16


def pairs(name):
    return LazyCall(QuestionPairs)(
        dataset_name=name, data_paths=["pairs.tsv"], tokenizer=tokenization.tokenizer, max_seq_length=8
    )


dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_nlp_train_loader)(dataset=[pairs("train")], num_workers=0)
dataloader.test = [LazyCall(build_nlp_test_loader)(dataset=pairs("dev"), num_workers=0)]

bert_cfg.update(
    dict(
        hidden_size=16,
        hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=8,
        num_classes=2,
    )
)
model = LazyCall(PairClassifier)(cfg=bert_cfg)

optim.lr = 0.01
optim.params.overrides = {"pos_embed": {"weight_decay": 0.0}}  # which BERT does not have
train.update(
    dict(
        activation_checkpoint=dict(enabled=True),
        train_micro_batch_size=2,
        global_batch_size=4,
        test_micro_batch_size=4,
        train_epoch=1,
        train_iter=0,
        log_period=1,
        warmup_ratio=0.01,
        evaluation=dict(enabled=True, evaluator=LazyCall(Margins)(), eval_period=100, eval_metric="margin"),
        dist=dict(
            data_parallel_size=1, tensor_parallel_size=1, pipeline_parallel_size=1, pipeline_num_layers=2
        ),
    )
)
