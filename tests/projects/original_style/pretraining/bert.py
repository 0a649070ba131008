"""Pre-trains BERT on Chinese token files, with the keys that the original's recipes set."""

from configs.common.data.bert_dataset import dataloader, tokenization
from configs.common.models.bert import pretrain_model as model
from configs.common.models.graph import graph
from configs.common.optim import optim  # noqa: F401
from configs.common.train import train
from libai.config import LazyCall
from libai.evaluation import PPLEvaluator

tokenization.tokenizer.vocab_file = "chinese.txt"
tokenization.tokenizer.do_chinese_wwm = True
for dataset in dataloader.train.dataset[0], dataloader.test[0].dataset:
    dataset.data_prefix = dataset.indexed_dataset.data_prefix = "chinese_text_sentence"
    dataset.max_seq_length = 16
del dataloader.train.dataset[0].max_num_samples
dataloader.test[0].dataset.max_num_samples = 4
dataloader.train.splits = [[8.0, 1.0, 1.0]]

model.cfg.update(
    hidden_size=16, hidden_layers=1, num_attention_heads=2, intermediate_size=32, max_position_embeddings=16
)
graph.enabled = False
train.update(train_iter=2, train_micro_batch_size=2, test_micro_batch_size=2, log_period=1)
train.input_placement_device = "cpu"
train.dist.pipeline_num_layers = model.cfg.hidden_layers
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
