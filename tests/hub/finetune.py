"""Fine-tunes the tiny BERT, with a new head and a tokenizer that has more entries than its table."""

from configs.common.models.graph import graph
from configs.common.optim import optim  # noqa: F401
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_loader
from libai.hub import load_pretrained
from libai.tokenizer import ByteTokenizer
from tests.hub.cases import TINY, Rows

model = LazyCall(load_pretrained)(name_or_folder=str(TINY / "bert"), num_labels=3)
tokenization = dict(tokenizer=LazyCall(ByteTokenizer)(), make_vocab_size_divisible_by=100)
dataloader = dict(
    train=LazyCall(build_nlp_train_loader)(dataset=[LazyCall(Rows)(), LazyCall(Rows)()], num_workers=0),
    test=[LazyCall(build_nlp_test_loader)(dataset=LazyCall(Rows)(), num_workers=0)],
)
graph.enabled = False
train.update(global_batch_size=2, train_micro_batch_size=None, test_micro_batch_size=2, train_iter=2)
train.evaluation.enabled = False
