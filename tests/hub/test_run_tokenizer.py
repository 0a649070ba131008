"""A run is opened with the tokenizer and the modules that it trained with."""

import shutil
import subprocess
import sys

import pytest

from libai import tokenizer as tokenizers
from libai.errors import ConfigError
from libai.hub import load_tokenizer, run_tokenizer
from libai.hub.runs import open_run
from tests.ranks import ROOT, launch_env
from tests.runs import TRAIN_NET, train
from tests.tokenizer.vocabularies import write_bpe, write_sentencepiece, write_words

TEXT = "the lower running cat"


def characters(folder):
    (folder / "text.txt").write_text(TEXT)
    return tokenizers.CharTokenizer(path=folder / "text.txt")


def published(folder):
    tokenizers.RobertaTokenizer(*write_bpe(folder)).save_pretrained(folder / "published")
    return load_tokenizer(folder / "published")


@pytest.mark.parametrize(
    "make",
    [
        characters,
        published,
        lambda folder: tokenizers.ByteTokenizer(eos_token="<eos>"),
        lambda folder: tokenizers.BertTokenizer(write_words(folder), do_lower_case=False),
        lambda folder: tokenizers.GPT2Tokenizer(*write_bpe(folder)),
        lambda folder: tokenizers.T5Tokenizer(write_sentencepiece(folder)),
    ],
)
def test_the_copy_outlives_the_files_of_each_kind_of_tokenizer(tmp_path, make):
    (files := tmp_path / "files").mkdir()
    original = make(files)
    original.add_tokens(["<added>"])
    run_tokenizer.save(original, digest := run_tokenizer.digest(original), tmp_path)
    shutil.rmtree(files)
    copy = run_tokenizer.load(None, digest, tmp_path)
    assert copy.encode(f"{TEXT}<added>") == original.encode(f"{TEXT}<added>")


def test_a_run_opens_from_elsewhere_after_its_corpus_has_changed(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "beside_the_script.py").write_text(
        "from libai.models import GPTForPreTraining\nclass Mine(GPTForPreTraining): pass\n"
    )
    (corpus := tmp_path / "text.txt").write_text("abc def\n" * 200)
    options = (
        "model._target_=beside_the_script.Mine",
        f"corpus={{path:{corpus},max_seq_length:8}}",
        f"tokenization.tokenizer={{_target_:libai.tokenizer.CharTokenizer,path:{corpus}}}",
        "model.cfg={hidden_layers:1,hidden_size:16,ffn_hidden_size:16,num_attention_heads:2}",
        "train={train_iter:1,sample:{enabled:False},evaluation:{enabled:False}}",
        "graph.enabled=False",
    )
    run, script = tmp_path / "run", shutil.copy(TRAIN_NET, project)
    train(run, *options, config=ROOT / "configs" / "gpt_quickstart.py", script=script)
    ids = tokenizers.CharTokenizer(path=corpus).encode("def")
    corpus.write_text("zbc def\n" * 200)
    assert tokenizers.CharTokenizer(path=corpus).encode("def") != ids

    command = [sys.executable, "-m", "libai.cli", "export", run, tmp_path / "exported"]
    subprocess.run(command, env=launch_env(), check=True, timeout=300)
    assert load_tokenizer(tmp_path / "exported").encode("def") == ids
    assert open_run(run / "model_final").tokenizer.encode("def") == ids

    shutil.rmtree(run / "run_tokenizer")
    with pytest.raises(ConfigError, match="no longer gives the tokenizer that this checkpoint trained with"):
        open_run(run)
    corpus.write_text("abc def\n")
    assert open_run(run).tokenizer.encode("def") == ids
