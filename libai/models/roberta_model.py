"""RoBERTa: BERT without sentence order, whose positions start after the padding id."""

from typing import Any

from omegaconf import DictConfig

from libai.config import configurable
from libai.layers import AttnMaskType, LMLogits
from libai.models.bert_model import (
    HEAD_KEYS,
    BertLMPredictionHead,
    BertModel,
    EncoderClassifier,
    name_other_heads,
)
from libai.models.utils.heads import lm_outputs
from libai.models.utils.keywords import keywords_from
from libai.models.utils.sequences import check_ids, count_tokens
from libai.runtime import flow, nn


class RobertaModel(BertModel):
    """A `BertModel`, with its arguments and shapes, whose default positions skip padding.

    Args:
        pad_token_id: the tokens of a row are at positions pad_token_id + 1 and up, wherever the row is padded.
    """

    @configurable
    def __init__(self, *args: Any, pad_token_id: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pad_token_id = self.settings["pad_token_id"] = pad_token_id

    @classmethod
    def from_config(cls, cfg: DictConfig) -> dict[str, Any]:
        keywords = keywords_from(cfg, BertModel, (*HEAD_KEYS, "pad_token_id"))
        return {**keywords, "pad_token_id": cfg.get("pad_token_id", 1)}

    def positions_of(self, input_ids: flow.Tensor) -> flow.Tensor:
        first = self.pad_token_id + 1
        limit = self.embeddings.max_sequence_length - first
        check_ids(input_ids, limit, f"max_position_embeddings, less the {first} that precede the first token")
        real = input_ids != self.pad_token_id
        return count_tokens(real) * real.to(flow.int64) + self.pad_token_id


class RobertaLMHead(BertLMPredictionHead):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__({**settings, "activation": "gelu"})
        self.lm_logits = LMLogits(settings["vocab_size"], bias=True)


class _RobertaLM(nn.Module):
    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        self.roberta = RobertaModel(cfg, add_pooling_layer=False)
        name_other_heads(self, cfg)
        self.lm_head = RobertaLMHead(self.roberta.settings)

    def _outputs(
        self, inputs: tuple, labels: flow.Tensor | None, loss_mask: flow.Tensor | None
    ) -> dict[str, flow.Tensor]:
        x = self.lm_head(self.roberta(*inputs)[0])
        return lm_outputs(self.lm_head.lm_logits, x, self.roberta.word_embeddings_weight(), labels, loss_mask)


class RobertaForPreTraining(_RobertaLM):
    """A `RobertaModel` built from `cfg`, with a head that predicts masked tokens.

    Shapes:
        input_ids, attention_mask, tokentype_ids, position_ids: as for `BertModel`.
        lm_labels: integers [batch, length]. A negative label is not scored.
        loss_mask: [batch, length], each token's weight in the loss.
        Returns {"lm_loss": a scalar} with labels, and else {"prediction_scores": [batch, length, vocab_size]}.
    """

    def forward(
        self,
        input_ids: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        tokentype_ids: flow.Tensor | None = None,
        position_ids: flow.Tensor | None = None,
        lm_labels: flow.Tensor | None = None,
        loss_mask: flow.Tensor | None = None,
    ) -> dict[str, flow.Tensor]:
        return self._outputs((input_ids, attention_mask, tokentype_ids, position_ids), lm_labels, loss_mask)


class RobertaForCausalLM(_RobertaLM):
    """A `RobertaModel` built from `cfg` that never looks ahead, with a head that predicts the next token.

    Shapes:
        input_ids, attention_mask, tokentype_ids, position_ids: as for `BertModel`.
        labels: integers [batch, length], already shifted. A negative label is not scored.
        loss_mask: [batch, length], each token's weight in the loss.
        Returns {"lm_loss": a scalar} with labels, and else {"prediction_scores": [batch, length, vocab_size]}.
    """

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__(cfg)
        for layer in self.roberta.encoders:
            layer.attn_mask_type = layer.self_attention.attn_mask_type = AttnMaskType.causal

    def forward(
        self,
        input_ids: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        tokentype_ids: flow.Tensor | None = None,
        position_ids: flow.Tensor | None = None,
        labels: flow.Tensor | None = None,
        loss_mask: flow.Tensor | None = None,
    ) -> dict[str, flow.Tensor]:
        return self._outputs((input_ids, attention_mask, tokentype_ids, position_ids), labels, loss_mask)


class RobertaForClassification(EncoderClassifier):
    """A `RobertaModel` built from `cfg`, with a classifier. `EncoderClassifier` has the keys and shapes."""

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__("roberta", RobertaModel(cfg), cfg)
