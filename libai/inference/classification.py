"""What the text and image classification pipelines share: from a model's scores to named labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from libai.config import try_get_key
from libai.errors import ConfigError, ModelError
from libai.inference.basic import BasePipeline, Keywords
from libai.inference.sampling import log_softmax
from libai.models.contract import run_model

_FUNCTIONS = {
    "softmax": lambda scores: np.exp(log_softmax(scores)),
    "sigmoid": lambda scores: np.exp(-np.logaddexp(0, -scores)),
    "none": lambda scores: scores,
}


class ClassificationPipeline(BasePipeline):
    """Gives {"label", "score"} of the best class, or with `return_all_scores=True` a list with every class.

    `function_to_apply` is "softmax", "sigmoid" (the default for a single output) or "none".
    """

    preprocess_keywords: Sequence[str] = ()

    def _parse_parameters(self, **given: Any) -> tuple[Keywords, Keywords, Keywords]:
        before = {name: given.pop(name) for name in self.preprocess_keywords if name in given}
        after: Keywords = {
            name: given.pop(name) for name in ("function_to_apply", "return_all_scores") if name in given
        }
        if given:
            known = ", ".join([*self.preprocess_keywords, "function_to_apply", "return_all_scores"])
            raise ConfigError(f"{type(self).__name__} has no keyword {next(iter(given))}. It takes {known}.")
        # Checked here because every rank runs this, and only rank 0 runs `postprocess`.
        if str(after.get("function_to_apply")).lower() not in _FUNCTIONS:
            raise ConfigError(
                f"function_to_apply={after['function_to_apply']!r} must be one of {', '.join(_FUNCTIONS)}."
            )
        return before, {}, after

    def forward(self, inputs: Keywords) -> Keywords:
        outputs = run_model(self.model, inputs)
        scores = outputs.get("logits", outputs.get("prediction_scores"))
        if scores is None or scores.ndim != 2:
            shapes = {key: tuple(getattr(value, "shape", ())) for key, value in outputs.items()}
            raise ModelError(
                f"{type(self).__name__} needs a classifier, whose output logits or prediction_scores is "
                f"[batch, classes], but {type(self.model).__name__} gave {shapes}."
            )
        return {"logits": scores}

    def postprocess(
        self, outputs: Keywords, function_to_apply: str | None = None, return_all_scores: bool = False
    ) -> Any:
        raw = outputs["logits" if "logits" in outputs else "prediction_scores"].float().numpy()[0]
        scores = _FUNCTIONS[(function_to_apply or ("sigmoid" if len(raw) == 1 else "softmax")).lower()](raw)
        names = self.label_names(len(raw))
        results = [{"label": name, "score": float(score)} for name, score in zip(names, scores, strict=True)]
        return results if return_all_scores else results[int(raw.argmax())]

    def label_names(self, count: int) -> list[str]:
        """The config's `id2label`, else the names that came with the weights, else `default_label_names`."""
        if (id2label := try_get_key(self.cfg, "model.cfg.id2label")) is not None:
            pairs = id2label.items() if hasattr(id2label, "items") else enumerate(id2label)
            names = [name for _, name in sorted((int(index), name) for index, name in pairs)]
        else:
            names = getattr(self.model, "label_names", None) or self.default_label_names(count)
        if len(names) != count:
            raise ConfigError(
                f"The model has {count} classes, but id2label names {len(names)}. Name each once."
            )
        return list(names)

    def default_label_names(self, count: int) -> list[str]:
        return [f"Label_{index}" for index in range(count)]
