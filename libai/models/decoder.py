"""The decoder that today's language models share, and the head that makes it predict tokens."""

from collections.abc import Callable

from libai.errors import ConfigError
from libai.layers import LMLogits
from libai.layers.block import attention_keywords, require_stage, uses_cache
from libai.layers.initializers import InitMethod, xavier_normal
from libai.layers.kv_cache import Cache, KeyValueCache
from libai.models.utils.heads import head_weight, lm_outputs
from libai.models.utils.sequences import check_ids, decoding_mask, decoding_positions, token_at
from libai.parallel import sharding
from libai.runtime import flow, nn


class Decoder(nn.Module):
    """A token embedding, a stack of layers and a final norm, in `embed_tokens`, `layers` and `norm`.

    Args:
        embed_tokens: turns ids into vectors, such as `VocabEmbedding`.
        make_layer: given i, builds layer i, usually a `Block` with `layer_idx=i`. The layers need not be alike.
            A module of your own is called as a `Block` calls its attention.
        hidden_layers: the number of layers.
        norm: the final norm, built with `layer_idx=-1`, or None.
        max_positions: longer rows are refused. None sets no limit.

    Shapes:
        input_ids: integers [batch, length].
        attention_mask: [batch, keys] with 1 for a token and 0 for padding, or [batch, length, keys]. The keys are
            the cached tokens and then `input_ids`.
        positions: integers [batch or 1, length]. By default they follow the cache and skip padding.
        cache: a `KeyValueCache`, to which this call adds its tokens.
        Returns [batch, length, hidden].
    """

    def __init__(
        self,
        embed_tokens: nn.Module,
        make_layer: Callable[[int], nn.Module],
        hidden_layers: int,
        norm: nn.Module | None = None,
        *,
        max_positions: int | None = None,
    ) -> None:
        super().__init__()
        if type(hidden_layers) is not int or hidden_layers < 0:
            raise ConfigError(f"hidden_layers must be a whole number from 0, not {hidden_layers!r}.")
        self.max_positions = max_positions
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList(make_layer(layer_idx) for layer_idx in range(hidden_layers))
        self.norm = norm
        for layer_idx, layer in enumerate(self.layers):
            if not hasattr(layer, "layer_idx"):
                layer.layer_idx = (
                    layer_idx  # This puts the plain `oneflow.nn` layers in it on the right stage.
                )
            require_stage(layer, layer_idx, f"layer {layer_idx} of the decoder")
        if norm is not None:
            require_stage(norm, -1, "the decoder's final norm")

    def forward(
        self,
        input_ids: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        positions: flow.Tensor | None = None,
        cache: Cache | None = None,
    ) -> flow.Tensor:
        check_ids(input_ids, self.max_positions, "max_position_embeddings")
        mask = decoding_mask(attention_mask, input_ids, cache)
        positions = decoding_positions(positions, attention_mask, input_ids, cache)
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, **attention_keywords(layer, mask, positions, cache))
        return x if self.norm is None else self.norm(x)


class CausalLM(nn.Module):
    """A `Decoder` and a head over its vocabulary, in `model` and `lm_head`. It trains and generates as it is.

    Args:
        model: the decoder. The shape of its `embed_tokens.weight` gives that of the head.
        tie_word_embeddings: the head uses that same weight, and has none of its own.
        init_method: fills the head's own weight.
        lm_head: a subclass of `LMLogits` in place of the plain one, for example to cap the logits.

    Shapes:
        input_ids: integers [batch, length].
        labels: integers [batch, length], already shifted: the token that each place should predict. A negative
            label is not scored.
        attention_mask: [batch, length] with 1 for a token and 0 for padding, or [batch, length, length].
        Returns {"lm_loss": a scalar} with labels, and else {"prediction_scores": [batch, length, vocabulary]}.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        tie_word_embeddings: bool = False,
        init_method: InitMethod = xavier_normal,
        lm_head: LMLogits | None = None,
    ) -> None:
        super().__init__()
        self.model, self.max_positions = model, model.max_positions
        vocab_size, hidden_size = model.embed_tokens.weight.shape
        self.lm_head = LMLogits(vocab_size) if lm_head is None else lm_head
        self.lm_head.weight = (
            None if tie_word_embeddings else head_weight(vocab_size, hidden_size, init_method)
        )

    def _head_weight(self) -> flow.Tensor:
        return self.model.embed_tokens.weight if self.lm_head.weight is None else self.lm_head.weight

    def forward(
        self,
        input_ids: flow.Tensor,
        labels: flow.Tensor | None = None,
        attention_mask: flow.Tensor | None = None,
    ) -> dict[str, flow.Tensor]:
        return lm_outputs(self.lm_head, self.model(input_ids, attention_mask), self._head_weight(), labels)

    def next_scores(
        self,
        input_ids: flow.Tensor,
        positions: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        cache: Cache | None = None,
        encoded: None = None,
    ) -> tuple[flow.Tensor, Cache]:
        """The scores [batch, vocabulary] of the token after `input_ids`, and the cache with those ids added."""
        cache = KeyValueCache() if cache is None else cache
        if all(uses_cache(layer) for layer in self.model.layers):
            hidden_states = self.model(input_ids, attention_mask, positions, cache)
        else:
            input_ids, positions = self._whole_text(input_ids, positions, cache)
            hidden_states = self.model(input_ids, attention_mask, positions)
        return self.lm_head(token_at(hidden_states, -1), self._head_weight()), cache

    def _whole_text(
        self, input_ids: flow.Tensor, positions: flow.Tensor, cache: Cache
    ) -> tuple[flow.Tensor, ...]:
        """For a model with a layer that cannot use the cache, the cache holds the ids and positions themselves."""
        text = input_ids, flow.zeros_like(input_ids) + sharding.to_stage(positions, 0)
        if self in cache:
            text = tuple(flow.cat(pair, dim=1) for pair in zip(cache[self], text, strict=True))
        cache[self] = text
        return text
