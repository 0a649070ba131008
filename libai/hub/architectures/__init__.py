"""The architectures that load from, and export to, transformers' format, by `model_type`."""

from libai.hub.architectures.bert import BERT, DISTILBERT, MEGATRON_BERT, ROBERTA
from libai.hub.architectures.gpt2 import GPT2
from libai.hub.architectures.llama import LLAMA
from libai.hub.architectures.t5 import T5
from libai.hub.architectures.vit import VIT

# Export takes the first that can express a model.
ARCHITECTURES = {
    each.model_type: each for each in (BERT, DISTILBERT, MEGATRON_BERT, ROBERTA, GPT2, LLAMA, T5, VIT)
}
