"""Chinese words for whole-word masking. Chinese has no spaces, so a dictionary has to find the words."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from libai.errors import ConfigError
from libai.utils.extras import needs_extra

# The blocks of Unicode in which BERT takes each character for a word of its own.
_CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]+"
)


def inside_words(text: str) -> set[int]:
    """The places in `text` of the Chinese characters that do not begin a word."""
    places: set[int] = set()
    for run in _CHINESE.finditer(text):
        for _, start, stop in _jieba().tokenize(run[0], HMM=False):
            places.update(range(run.start() + start + 1, run.start() + stop))
    return places


def continuation_ids(vocab: Mapping[str, int]) -> dict[int, int]:
    """For each Chinese character x that `vocab` has both as `x` and as `##x`, the first id and the second."""
    return {
        index: vocab[f"##{token}"]
        for token, index in vocab.items()
        if len(token) == 1 and _CHINESE.match(token) and f"##{token}" in vocab
    }


def _jieba() -> Any:
    """Imported at the first Chinese text, so that a config which sets `do_chinese_wwm` runs on others without it."""
    try:
        import jieba
    except ImportError:
        raise ConfigError(f"do_chinese_wwm=True {needs_extra('chinese')}.") from None
    jieba.setLogLevel(logging.WARNING)
    return jieba
