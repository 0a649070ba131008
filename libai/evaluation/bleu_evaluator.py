"""Corpus BLEU, as sacreBLEU defines it."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

from libai.errors import ConfigError, DataError, ModelError
from libai.evaluation.base import DatasetEvaluator
from libai.evaluation.utils import to_numpy
from libai.utils.extras import needs_extra

logger = logging.getLogger(__name__)


class BLEUEvaluator(DatasetEvaluator):
    """`bleu_score`, from 0 to 100, of `outputs["candidate"]` against `inputs["reference"]`.

    A row is a text or token ids, and a reference may be a list of texts. Negative ids are padding. `tokenizer`
    decodes ids, up to its end token; without one each id counts as a word. `options` go to `sacrebleu.BLEU`.
    """

    def __init__(self, tokenizer: Any = None, **options: Any) -> None:
        try:
            from sacrebleu.metrics import BLEU
        except ImportError:
            raise ConfigError(f"BLEUEvaluator {needs_extra('bleu')}.") from None
        try:
            self._bleu = BLEU(**options)
        except (TypeError, KeyError) as error:
            raise ConfigError(f"sacreBLEU does not take the options {options}: {error}.") from None
        self.tokenizer = tokenizer
        self.reset()

    def reset(self) -> None:
        self._candidates: list[str] = []
        self._references: list[list[str]] = []

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        if "candidate" not in outputs:
            raise ModelError(
                f"BLEUEvaluator needs the output 'candidate', but the model returned {list(outputs)}."
            )
        if "reference" not in inputs:
            raise DataError(
                f"BLEUEvaluator needs the field 'reference', but the test batch has {list(inputs)}."
            )
        candidates, references = (
            rows if isinstance(rows, list | tuple) else to_numpy(rows).reshape(len(rows), -1)
            for rows in (outputs["candidate"], inputs["reference"])
        )
        if len(candidates) != len(references):
            raise ModelError(
                f"The model returned {len(candidates)} candidates for {len(references)} references. It must "
                "return one for each row of the whole batch."
            )
        for candidate, reference in zip(candidates, references, strict=True):
            listed = list(reference) if _are_texts(reference) else [reference]
            if self.tokenizer is None and any(
                isinstance(x, str) != isinstance(candidate, str) for x in listed
            ):
                raise ConfigError(
                    "BLEUEvaluator got text on one side and ids on the other. Give it a tokenizer."
                )
            self._candidates.append(self._text(candidate))
            self._references.append([self._text(one) for one in listed])

    def _text(self, row: Any) -> str:
        if isinstance(row, str):
            return row
        ids = to_numpy(row)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise DataError(f"BLEUEvaluator takes one text or one row of integer ids, not {row!r:.80}.")
        kept = ids[ids >= 0].tolist()
        if self.tokenizer is None:
            return " ".join(map(str, kept))
        end = self.tokenizer.end_token_id
        if end in kept[1:]:  # in first place it is a start token, as in GPT-2
            kept = kept[: kept.index(end, 1)]
        return self.tokenizer.decode(kept, skip_special_tokens=True)

    def evaluate(self) -> dict[str, float]:
        if not self._candidates:
            return {}
        # sacreBLEU takes a stream for each rank of reference, with None where a row has fewer.
        streams = list(itertools.zip_longest(*self._references))
        score = self._bleu.corpus_score(self._candidates, streams)
        logger.info("sacreBLEU's signature: %s", self._bleu.get_signature())
        return {"bleu_score": score.score}


def _are_texts(row: Any) -> bool:
    return isinstance(row, list | tuple) and bool(row) and all(isinstance(item, str) for item in row)
