"""Telling whether two questions ask the same, with a tokenizer, a data set, a model and an evaluator of its own."""

import oneflow as flow
from oneflow import nn

from libai.data.structures import DistTensorData, Instance
from libai.evaluation.cls_evaluator import ClsEvaluator
from libai.layers import Linear
from libai.models.bert_model import BertModel
from libai.models.utils import init_method_normal
from libai.tokenizer.tokenization_base import PreTrainedTokenizer
from libai.utils import distributed as dist


class WordTokenizer(PreTrainedTokenizer):
    """It leaves most of the base class unimplemented, and its `tokenize` gives ids."""

    def __init__(self, vocab_file, lower_case=True):
        super().__init__("Lower-case words" if lower_case else "Words")
        with open(vocab_file, encoding="utf-8") as file:
            self.ids = {word: index for index, word in enumerate(file.read().split())}
        self.lower_case, self._additional_special_tokens = lower_case, []
        self._eos_token = "[EOS]"
        self._eos_token_id = self.ids.setdefault(self._eos_token, len(self.ids))

    @property
    def vocab_size(self):
        return len(self.ids)

    @property
    def eos_token(self):
        return self._eos_token

    @property
    def eos_token_id(self):
        return self._eos_token_id

    @property
    def additional_special_tokens(self):
        return self._additional_special_tokens

    def tokenize(self, text):
        return [self.ids[word] for word in (text.lower() if self.lower_case else text).split()]


class QuestionPairs(flow.utils.data.Dataset):
    def __init__(self, dataset_name, data_paths, tokenizer, max_seq_length):
        self.dataset_name, self.tokenizer, self.length = dataset_name, tokenizer, max_seq_length
        self.rows = []
        for path in data_paths:
            with open(path, encoding="utf-8") as file:
                self.rows += [line.rstrip("\n").split("\t") for line in file]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, idx):
        *questions, label = self.rows[idx]
        first, second = ([*self.tokenizer.tokenize(text), self.tokenizer.eos_token_id] for text in questions)

        def padded(values):
            return DistTensorData(flow.tensor(values + [0] * (self.length - len(values)), dtype=flow.long))

        return Instance(
            model_input=padded(first + second),
            attention_mask=padded([1] * len(first + second)),
            tokentype_ids=padded([0] * len(first) + [1] * len(second)),
            labels=DistTensorData(flow.tensor(int(label), dtype=flow.long), placement_idx=-1),
        )


class PairClassifier(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.bert = BertModel(cfg)
        self.dropout = nn.Dropout(cfg.hidden_dropout_prob)
        init = init_method_normal(cfg.initializer_range)
        self.head = Linear(cfg.hidden_size, cfg.num_classes, parallel="row", init_method=init, layer_idx=-1)

    def forward(self, model_input, attention_mask, tokentype_ids=None, labels=None):
        _, pooled = self.bert(model_input, attention_mask, tokentype_ids)
        logits = self.head(self.dropout(pooled))
        if not self.training:
            return {"prediction_scores": logits}
        loss = nn.CrossEntropyLoss()(logits, labels)
        return {"total_loss": loss.to_global(sbp=dist.get_nd_sbp([flow.sbp.partial_sum, flow.sbp.broadcast]))}


class Margins(ClsEvaluator):
    def process(self, inputs, outputs):
        scores = outputs["prediction_scores"]
        self._predictions += (scores[:, 1] - scores[:, 0]).tolist()

    def evaluate(self):
        if not dist.is_main_process():
            return {}
        return {"pairs": len(self._predictions), "margin": sum(self._predictions)}
