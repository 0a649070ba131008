"""Classes that projects may import, but cannot use."""

from typing import Any, NoReturn

from libai.errors import ConfigError

_GENERATE = "For text, use libai.inference.generate(model, tokenizer, prompt) or `libai generate`."


class BasePipeline:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            f"The inference pipelines (BasePipeline, here {type(self).__name__}) are not available yet. "
            f"{_GENERATE} To classify, call the model that libai.hub.load_pretrained returns."
        )


class TextGenerationPipeline(BasePipeline):
    pass


class TextClassificationPipeline(BasePipeline):
    pass


class ImageClassificationPipeline(BasePipeline):
    pass


class Generator:
    """A model that has this among its bases still trains; only its `generate` is refused."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Generator:
            _refuse_generator()
        return super().__new__(cls)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_generator()


def _refuse_generator() -> NoReturn:
    raise ConfigError(f"Generator, with its beam search and penalties, is not available yet. {_GENERATE}")
