"""A text in, its class out."""

import numpy as np

from libai.config.names import parameters
from libai.errors import ConfigError, DataError
from libai.inference.arrays import to_tensor
from libai.inference.basic import Keywords
from libai.inference.classification import ClassificationPipeline


class TextClassificationPipeline(ClassificationPipeline):
    """`pipeline(text)` gives {"label", "score"}. See `BasePipeline` and `ClassificationPipeline` for the arguments.

    `text_pair` is a second text, and `max_length` cuts the tokens to that many.
    """

    preprocess_keywords = "text_pair", "max_length"

    def preprocess(
        self, inputs: str, text_pair: str | None = None, max_length: int | None = None
    ) -> Keywords:
        if not isinstance(inputs, str):
            raise DataError(f"{type(self).__name__} takes one string in each call, not {inputs!r:.60}.")
        if self.tokenizer is None:
            raise ConfigError(f"{type(self).__name__} needs a tokenizer. Give the config a `tokenization`.")
        fields = self.tokenizer.encode_inputs(inputs, text_pair, max_length=max_length)
        takes = {"input_ids", *parameters(type(self.model).forward)}
        return {name: to_tensor(np.array([ids], np.int64)) for name, ids in fields.items() if name in takes}
