"""A text in, a language model's text out."""

from collections.abc import Sequence
from typing import Any

from libai.config import try_get_key
from libai.errors import ConfigError
from libai.inference.arrays import to_array
from libai.inference.basic import BasePipeline, Keywords
from libai.inference.generator.arguments import has_encoder
from libai.inference.generator.generation_utils import Generator
from libai.inference.options import end_ids
from libai.inference.published import text_options
from libai.inference.text import Decoder, encode_prompt, generate


class TextGenerationPipeline(BasePipeline):
    """`pipeline(text)`, or a list of texts, gives a list of {"generated_text"}. See `BasePipeline` for the arguments.

    Keywords go to the model's `generate` if it mixes in `Generator`, and else to `libai.inference.generate`. A
    decoder's text begins with the prompt, unless `return_full_text=False`.
    """

    def _parse_parameters(self, **given: Any) -> tuple[Keywords, Keywords, Keywords]:
        after = {"return_full_text": given.pop("return_full_text")} if "return_full_text" in given else {}
        # A limit in the call replaces the constructor's, whichever of the two names each of them uses.
        if given.keys() & {"max_length", "max_new_tokens"}:
            given = {"max_length": None, "max_new_tokens": None, **given}
        return {}, given, after

    def preprocess(self, inputs: str | Sequence[str]) -> Keywords:
        if self.tokenizer is None:
            raise ConfigError(f"{type(self).__name__} needs a tokenizer. Give the config a `tokenization`.")
        return {"prompts": list(inputs) if isinstance(inputs, list | tuple) else [inputs]}

    def forward(self, inputs: Keywords, **options: Any) -> Keywords:
        prompts = inputs["prompts"]
        if isinstance(self.model, Generator):
            # One prompt at a time, since a model of the user's may count padding among its positions.
            pairs = [(prompt, text) for prompt in prompts for text in self._texts_of_mixin(prompt, **options)]
            return {"prompts": [prompt for prompt, _ in pairs], "texts": [text for _, text in pairs]}
        options = {**text_options(self.model, self.cfg), **options}
        texts = generate(self.model, self.tokenizer, prompts, **options)
        return {
            "prompts": [each for each in prompts for _ in range(len(texts) // len(prompts))],
            "texts": texts,
        }

    def _texts_of_mixin(self, prompt: str, skip_special_tokens: bool = True, **options: Any) -> list[str]:
        answers = has_encoder(self.model)
        ids = encode_prompt(self.tokenizer, prompt, answers)
        ends = (
            options.get("eos_token_id"),
            try_get_key(self.cfg, "model.cfg.eos_token_id"),
            text_options(self.model, self.cfg).get("stop_ids"),
            self.tokenizer.eos_token_id,
        )
        stops = options["eos_token_id"] = end_ids(next((x for x in ends if x is not None), ()))
        texts = []
        for row in to_array(self.model.generate([ids], **options)).tolist():
            new = row[1 if answers else len(ids) :]
            decoder = Decoder(self.tokenizer, [] if answers else ids, skip_special_tokens)
            end = next((place for place, token in enumerate(new) if token in stops), len(new))
            texts.append("".join(map(decoder.add, new[:end])) + decoder.rest())
        return texts

    def postprocess(self, outputs: Keywords, return_full_text: bool = True) -> list[dict[str, str]]:
        with_prompt = return_full_text and not has_encoder(self.model)
        pairs = zip(outputs["prompts"], outputs["texts"], strict=True)
        return [{"generated_text": prompt + text if with_prompt else text} for prompt, text in pairs]
