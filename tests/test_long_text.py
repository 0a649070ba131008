"""Text that would keep a backtracking regular expression busy for hours is read at once."""

import pytest

from libai.config import LazyConfig
from libai.config.nodes import as_config, escape
from libai.data.data_utils.corpus import split_sentences
from libai.data.labels import label_key

LONG = 900_000


def test_long_runs_in_configs(tmp_path):
    (path := tmp_path / "c.yaml").write_text(f"a: {'1' * LONG}x")
    assert len(LazyConfig.load(path).a) == LONG + 1
    slashes = "\\" * LONG + "x"
    assert escape(slashes) == slashes
    assert LazyConfig.apply_overrides(as_config({"a": None}), [f"a='{slashes}'"]).a == slashes


@pytest.mark.parametrize("unit", ["1", " ", ". ", ".)"])
def test_long_runs_in_data(unit):
    text = f"{unit * (LONG // 4)}x"
    assert label_key(text) == text.strip()
    assert "".join(split_sentences(text, keep_newlines=True)) == text
