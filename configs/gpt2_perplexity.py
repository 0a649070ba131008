"""Score the published GPT-2 on WikiText-2. Run it with --eval-only corpus.path=wiki.test.raw."""

from omegaconf import OmegaConf

from libai.config import LazyCall
from libai.data import build_nlp_test_loader
from libai.data.datasets import WikiTextDataset
from libai.evaluation import PPLEvaluator
from libai.hub import load_pretrained, load_tokenizer

from .common.models.graph import graph
from .common.train import train

model = LazyCall(load_pretrained)(name_or_folder="openai-community/gpt2")
tokenization = dict(tokenizer=LazyCall(load_tokenizer)(name_or_folder="${model.name_or_folder}"))

corpus = dict(path="wiki.test.raw", max_seq_length=1024)
dataloader = OmegaConf.create()
dataloader.test = [
    LazyCall(build_nlp_test_loader)(
        dataset=LazyCall(WikiTextDataset)(path="${corpus.path}", max_seq_length="${corpus.max_seq_length}"),
        num_workers=0,
    )
]

train.output_dir = "output/gpt2_perplexity"
train.test_micro_batch_size = 1
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
