"""Reading job files. No rank is started."""

import json

import pytest

from libai.bench.train.job import identify, read_job_file, read_settings
from libai.cli import main
from libai.errors import ConfigError
from tests.ranks import ROOT

JOB = dict(
    model="gpt", train_dataset="mock", mbs=2, gbs=8, seq_len=16, lr=1e-4, train_iters=5, warmup_iterations=2
)


def read(path):
    return read_settings(*read_job_file(str(path)))[0]


def saved(tmp_path, content, encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (path := tmp_path / "job.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return path


@pytest.mark.parametrize(
    "name", sorted({p.name for p in ROOT.glob("configs/bench/*.json")} - {"llama_sizes.json"})
)
def test_shipped_jobs_are_found_by_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, notes = read_settings(*read_job_file(name))
    assert job["train_iters"] == job["warmup_iterations"] + job["measured_iterations"] and not notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_as_people_write_it(tmp_path, encoding):
    plain = JOB | dict(
        lr_scheduler_type="linear", parallel=dict(tp=2, sp=1, pp=dict(size=2, type="zero_bubble"))
    )
    expected = read(saved(tmp_path, dict(config=plain)))
    arguments = {
        "MBS": "2",
        "gbs": 8.0,
        "seq-len": " 16",
        "lr": "1E-4",
        "lr_scheduler": "Linear",
        "min_lr": None,
    }
    arguments["parallel"] = dict(dp=None, tp=dict(size=2), sp=True, PP=dict(size="2", type="Zero-Bubble"))
    config = dict(model=" GPT", train_dataset="Mock", test_dataset="", _note=1, train_args=arguments)
    config.update(warmup_iterations=2, measured_iterations=3)
    assert read(saved(tmp_path, dict(config=config), encoding)) == expected
    assert expected["parallel"] == dict(dp=1, tp=2, sp=1, pp=dict(size=2, type="zero_bubble"))


def test_settings_without_effect_are_noted(tmp_path):
    idle = dict(min_lr=1e-5, eval_interval=2, eval_iters=1)
    _, notes = read_settings(dict(config=JOB | idle | dict(lr_scheduler="constant")), tmp_path)
    assert [note.partition(" has no effect")[0] for note in notes] == list(idle)
    assert not read_settings(dict(config=JOB | idle | dict(validation_dataset="mock")), tmp_path)[1]


def test_names_may_stand_at_either_level():
    names = dict(run_id="r.1", testcase="train.X.Pretrain")
    assert identify(dict(names, config={})) == identify(dict(config=names))
    assert identify(dict(config={})).run_id.startswith("train.libai.Pretrain.2")
    for content in dict(run_id="a", config=dict(run_id="b")), dict(run_id="../up"):
        with pytest.raises(ConfigError, match="run_id"):
            identify(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model="mamba"), "model is 'mamba'"),
        (dict(model="absent.py"), "model is 'absent.py'"),
        (dict(train_dataset="data/absent"), "train_dataset is 'data/absent'"),
        (dict(train_dataset=""), "train_dataset is empty"),
        (dict(train_dataset=None, test_dataset=__file__), "no train_dataset"),
        (dict(train_itres=3), "Did you mean train_iters?"),
        (dict(train_args=dict(mbs=4)), "sets mbs twice"),
        (dict(gbs=7), "gbs is 7"),
        (dict(mbs=True), "mbs is True"),
        (dict(train_iters="1.000"), "train_iters is '1.000'"),
        (dict(lr="0,1"), "lr is '0,1'"),
        (dict(lr=float("nan")), "lr is nan"),
        (dict(precision="fp8"), "precision is 'fp8'"),
        (dict(device=dict(gpu_platform="ascend")), "device is 'ascend'"),
        (dict(parallel=dict(pp=dict(size=2, type="chimera"))), "parallel.pp.type is 'chimera'"),
        (dict(parallel=dict(tp=2, sp=4)), "parallel.sp is 4"),
        (dict(parallel=dict(tp=10**6)), "1000000 ranks"),
        (dict(warmup_iterations=5), "warmup_iterations is 5"),
        (dict(warmup_ratio=0.1, warmup_steps=1), "both warmup_ratio and warmup_steps"),
        (dict(extra_args=["--use-flash-attn"]), "extra_args has '--use-flash-attn'"),
        (dict(testcase="train.X.LoRA"), "testcase is 'train.X.LoRA'"),
    ],
)
def test_a_wrong_value_is_refused_by_name_and_leaves_a_result(tmp_path, capsys, change, message):
    job = saved(tmp_path, dict(run_id="r", config=JOB | change | dict(output_dir=str(tmp_path))))
    assert main(["bench", "train", str(job)]) == 1
    result = json.loads((tmp_path / "r_result.json").read_text())
    assert (result["success"], result["result_code"]) == (1, 1)
    assert message in result["error_msg"] and capsys.readouterr().err == result["error_msg"] + "\n"
    assert (tmp_path / "r_train_loss.csv").read_text() == "iteration,loss\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"config": {\n"mbs": 2,\n}}', "job.json, line 3"),
        ('{"config": {"mbs": 2, "mbs": 4}}', "sets mbs twice"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "one JSON object"),
    ],
    ids=range(4),
)
def test_bad_json_names_its_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read(saved(tmp_path, text))
