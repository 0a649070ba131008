"""Instruction tuning of a published Llama. For your own rows, add: task.train=train.jsonl task.test=dev.jsonl"""

from pathlib import Path

from configs.common.models.graph import graph
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_loader, trim_padding
from libai.evaluation import PPLEvaluator
from libai.hub import load_pretrained, load_tokenizer
from projects.llama_finetune.dataset.instructions import InstructionDataset

_sample = Path(__file__).resolve().parents[1] / "dataset" / "sample"
task = dict(
    pretrained="HuggingFaceTB/SmolLM2-135M-Instruct",  # a name on the Hugging Face hub, or a folder
    train=str(_sample / "train.jsonl"),
    test=str(_sample / "dev.jsonl"),
    columns=None,  # the prompt's columns, then the response's; the usual names are found without it
    # This is SmolLM2's form of a turn. Another model needs its own.
    prompt_format="<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
    max_seq_length=512,
)

model = LazyCall(load_pretrained)(name_or_folder="${task.pretrained}")
tokenization = dict(tokenizer=LazyCall(load_tokenizer)(name_or_folder="${task.pretrained}"))


def _dataset(path):
    # The trainer adds the tokenizer.
    return LazyCall(InstructionDataset)(
        path=path,
        columns="${task.columns}",
        prompt_format="${task.prompt_format}",
        max_seq_length="${task.max_seq_length}",
    )


_loading = dict(collate_fn=trim_padding, num_workers=0)
dataloader = dict(
    train=LazyCall(build_nlp_train_loader)(dataset=[_dataset("${task.train}")], **_loading),
    test=[LazyCall(build_nlp_test_loader)(dataset=_dataset("${task.test}"), **_loading)],
)

optim.lr = 5e-5

graph.enabled = False  # batches differ in length, and a graph compiles again for each

train.output_dir = "output/llama_finetune"
train.global_batch_size = 4  # fixed, so that the run is the same on any number of ranks
train.train_micro_batch_size = None
train.test_micro_batch_size = 4
train.train_iter = 0
train.train_epoch = 2
train.warmup_ratio = 0.1
train.checkpointer.period = 500
train.checkpointer.max_to_keep = 2
train.evaluation.update(eval_period=500, eval_metric="lm_loss", eval_mode="min")
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
