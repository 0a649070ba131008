"""An image in, its class out."""

import logging
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from PIL import Image

from libai.config import instantiate, try_get_key
from libai.data import transforms
from libai.data.image_files import read_image
from libai.errors import ConfigError, DataError, HubError
from libai.inference.arrays import to_tensor
from libai.inference.basic import Keywords
from libai.inference.classification import ClassificationPipeline
from libai.inference.published import PREPROCESSOR, published_transform
from libai.inference.utils import imagenet_class
from libai.utils.logger import log_first_n


class ImageClassificationPipeline(ClassificationPipeline):
    """`pipeline(path)` gives {"label", "score"}. See `BasePipeline` and `ClassificationPipeline` for the arguments.

    The image, a file or a Pillow image, goes through the keyword `transform`. The default is the transform of the
    config's first test set, or else the one that a published model describes.
    """

    preprocess_keywords = ("transform",)

    @cached_property
    def transform(self) -> Callable[[Image.Image], Any]:
        if loaders := try_get_key(self.cfg, "dataloader.test"):
            dataset = (loaders if "dataset" in loaders else loaders[0]).get("dataset") or {}
            return instantiate(dataset.get("transform")) or transforms.to_array
        if (published := published_transform(self.model)) is None:
            raise ConfigError(
                f"There is neither a test set in the config nor a {PREPROCESSOR} to say how images are prepared. "
                "Pass transform=, a function from a Pillow image to an array [channels, height, width]."
            )
        return published

    def preprocess(self, inputs: Any, transform: Callable[[Image.Image], Any] | None = None) -> Keywords:
        settings = getattr(self.model, "settings", None) or self.cfg.model.get("cfg") or {}
        mode = "L" if settings.get("in_chans") == 1 else "RGB"
        if isinstance(inputs, str | os.PathLike):
            image = read_image(os.fspath(inputs), mode)
        elif isinstance(inputs, Image.Image):
            image = inputs.convert(mode)
        else:
            raise DataError(f"{type(self).__name__} takes one file name or Pillow image, not {inputs!r:.60}.")
        return {"images": to_tensor(transforms.to_array((transform or self.transform)(image))[None])}

    def default_label_names(self, count: int) -> list[str]:
        if count == imagenet_class.NUM_CLASSES:
            try:
                return imagenet_class.IMAGENET_LABELS
            except HubError as error:
                log_first_n(logging.WARNING, f"The labels are numbered, without ImageNet's names. {error}")
        return super().default_label_names(count)
