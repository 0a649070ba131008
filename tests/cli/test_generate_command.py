import json
import subprocess
import sys

import pytest

from libai.config import LazyConfig
from libai.engine import DefaultTrainer
from libai.hub import save_pretrained
from libai.inference import generate
from libai.inference.text_generation import TextGenerationPipeline
from tests.ranks import ROOT, launch_env


def command(*words, piped=b""):
    words = [sys.executable, "-m", "libai.cli", "generate", *map(str, words)]
    return subprocess.run(words, input=piped, capture_output=True, env=launch_env(), timeout=300)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """A run that has begun to learn one sentence."""
    folder = tmp_path_factory.mktemp("generate")
    (folder / "text.txt").write_text("a café, 你好\n" * 200, encoding="utf-8")
    options = [
        f"train.output_dir={folder}",
        f"corpus.path={folder / 'text.txt'}",
        "model.cfg={hidden_layers:1,hidden_size:32,ffn_hidden_size:32}",
        "train={train_iter:20,global_batch_size:2,train_micro_batch_size:2,warmup_ratio:0}",
        "optim.lr=0.02",
        "graph.enabled=False",
        "train.sample.enabled=False",
        "train.evaluation.enabled=False",
    ]
    cfg = LazyConfig.apply_overrides(LazyConfig.load(ROOT / "configs" / "gpt_quickstart.py"), options)
    LazyConfig.save(cfg, folder / "config.yaml")
    (trainer := DefaultTrainer(cfg)).train()
    return trainer


def test_a_run_streams_only_its_text_on_two_ranks(trainer):
    done = command(trainer.cfg.train.output_dir, "-", "--max-new-tokens=11", "--ranks=2", piped=b"a ca")
    text = generate(trainer.model, trainer.tokenizer, "a ca", 11)
    assert text and (done.returncode, done.stdout.decode()) == (0, f"a ca{text}\n"), done.stderr


def test_an_exported_folder_samples_a_batch_as_the_library_does(trainer, tmp_path):
    save_pretrained(trainer.model, tmp_path, trainer.tokenizer)
    prompts, options = ["a", "你好"], dict(max_new_tokens=9, temperature=3.0, top_k=20, top_p=0.9, seed=4)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = command(tmp_path, *flags, *prompts, "--json")
    texts = generate(trainer.model, trainer.tokenizer, prompts, **options)
    expected = [dict(prompt=prompt, text=text) for prompt, text in zip(prompts, texts, strict=True)]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr


def test_beams_and_penalties_are_the_librarys(trainer):
    options = dict(
        max_length=12, num_beams=3, num_return_sequences=2, no_repeat_ngram_size=1, length_penalty=2
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = command(trainer.cfg.train.output_dir, "a ca", *flags, "--early-stopping", "--json")
    texts = generate(trainer.model, trainer.tokenizer, "a ca", early_stopping=True, **options)
    assert len({*texts, generate(trainer.model, trainer.tokenizer, "a ca", 8)}) == 3
    expected = [dict(prompt="a ca", text=text) for text in texts]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr


def test_a_pipeline_opens_the_run_or_its_checkpoint(trainer):
    folder, text = trainer.cfg.train.output_dir, generate(trainer.model, trainer.tokenizer, "a ca", 11)
    for pipeline in (
        TextGenerationPipeline(folder),
        TextGenerationPipeline(f"{folder}/config.yaml", model_path=f"{folder}/model_final"),
    ):
        assert pipeline("a ca", max_new_tokens=11) == [{"generated_text": f"a ca{text}"}]


def test_a_mistake_is_one_message(tmp_path):
    done = command(tmp_path, "a", "--top-p=2")
    assert done.returncode == 1 and done.stderr.decode().count("\n") == 1 and b"top_p=2.0" in done.stderr
