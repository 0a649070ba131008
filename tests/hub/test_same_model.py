"""What is loaded or exported is the model that was meant, or else it is refused.

The numbers here are those of transformers 5.27.1 for the same edited folders and inputs.
"""

import logging

import numpy as np
import pytest
from omegaconf import DictConfig

from libai import layers, models, parallel
from libai.config import default_argument_parser
from libai.engine import DefaultTrainer, hooks
from libai.engine.main import main
from libai.errors import ConfigError, DataError, HubError
from libai.hub import load_pretrained, save_pretrained
from libai.hub.runs import open_run
from libai.runtime import flow, nn
from tests.hub.cases import RENAMED, TINY, config_of, edited, error, expected, scores
from tests.layers.numpy_layers import placed
from tests.logs import logged
from tests.runs import GPT, metrics


def other_activation(model):
    for layer in model.model.layers:
        weights, layer.mlp = (
            layer.mlp.state_dict(),
            layers.MLP(16, 24, bias=False, activation="squared_relu", gated=True),
        )
        layer.mlp.load_state_dict(weights)


def untie(model):
    model.lm_head.weight = None


def set_on(path, name, value):
    return lambda model: setattr(
        dict(model.named_modules())[path], name, value() if callable(value) else value
    )


def pool_by_mean(model):
    model.forward_head = lambda x: model.head(model.norm(x.mean(1)))


def hook(model):
    model.GPT_model.transformer.layers[1].register_forward_hook(lambda module, inputs, y: y + y * y)


CHANGES = {
    "another MLP": ("llama", other_activation, "differ by up to.*model.layers.0.mlp, model.layers.1.mlp"),
    "an attribute": (
        "llama",
        set_on("model.layers.1.self_attention.rotary", "base", 5.0),
        "self_attention.rotary",
    ),
    "a wider MLP": (
        "llama",
        set_on("model.layers.0", "mlp", lambda: layers.FeedForward(16, 8)),
        r"shape \(8, 16\)",
    ),
    "a new bias": (
        "llama",
        set_on("model.layers.0", "mlp", lambda: layers.FeedForward(16, 24, bias=True)),
        "no place for its model.layers.0.mlp.dense_h_to_gate.bias",
    ),
    "a norm left out": ("llama", set_on("model", "norm", nn.Identity), "has no model.norm.weight"),
    "a head tied later": ("llama", untie, "has no lm_head.weight"),
    "a hook": ("gpt2", hook, "differ by up to.*GPT_model.transformer.layers.1"),
    "a mask": (
        "bert",
        set_on("bert.encoders.0.self_attention", "attn_mask_type", layers.AttnMaskType.causal),
        "differ by up to",
    ),
    "a pooler": (
        "bert-classifier",
        set_on("bert.pooler", "activation_func", nn.ReLU),
        "bert.pooler.activation_func",
    ),
    "a decoder's scale": ("t5", set_on("t5_model", "output_scale", 1.0), "differ by up to.*t5_model"),
    "a method": ("vit", pool_by_mean, "differ by up to"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_does_not_export_as_the_stock_one(change, tmp_path):
    name, apply, message = CHANGES[change]
    apply(model := load_pretrained(TINY / name))
    with pytest.raises(HubError, match=f"would load another model.*{message}"):
        save_pretrained(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_setting_that_config_json_cannot_say_is_refused(tmp_path):
    model = load_pretrained(TINY / "t5", apply_residual_post_layernorm=True)
    with pytest.raises(HubError, match="would load another model"):
        save_pretrained(model, tmp_path)


def test_a_change_that_shows_only_in_long_rows(tmp_path):
    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = layers.DotProductAttention()

        def forward(self, query, key, value, mask):
            length = query.shape[1]
            window = placed(~np.tri(length, k=-40, dtype=bool)[None, None])
            return self.attend(query, key, value, window if mask is None else flow.logical_and(mask, window))

    model = load_pretrained(TINY / "llama", max_position_embeddings=64)
    model.model.layers[0].self_attention.core = Window()
    assert error(model, "llama") < 1e-5
    with pytest.raises(HubError, match="would load another model.*self_attention.core"):
        save_pretrained(model, tmp_path)


@pytest.mark.parametrize("positions", [8, 40])
def test_the_check_keeps_to_a_length_that_config_json_does_not_state(positions, tmp_path):
    save_pretrained(load_pretrained(TINY / "t5", max_position_embeddings=positions), tmp_path)
    assert (tmp_path / "config.json").exists()


def test_a_changed_attribute_that_shows_only_in_long_rows(tmp_path):
    sizes = dict(vocab_size=37, hidden_size=16, hidden_layers=1, num_attention_heads=4, intermediate_size=8)
    published = dict(relative_attention_num_buckets=64, norm="rms", bias=False, scale_attention=False)
    model = models.T5Model(**sizes, **published, scale_output=True, initializer_range=0.3)
    model.encoder.relative_bias.max_distance = 20  # Distances below 16 have a bucket each, whatever this is.
    with pytest.raises(HubError, match="would load another model.*encoder.relative_bias"):
        save_pretrained(model, tmp_path)


def test_an_attribute_that_changed_in_training_is_part_of_the_model(tmp_path):
    def anneal(trainer):
        trainer.model.GPT_model.transformer.layernorm_f.eps = 0.5

    class Annealing(DefaultTrainer):
        def build_hooks(self):
            return [hooks.CallbackHook(before_step=anneal), *super().build_hooks()]

    def run(*options):
        small = "graph.enabled=False", "model.cfg.hidden_layers=1", "train.train_iter=1"
        words = ["--config-file", str(GPT), f"train.output_dir={tmp_path}", *small, *options]
        main(default_argument_parser().parse_args(words), Annealing)

    run("train.evaluation.enabled=True")
    run("--eval-only", "--resume")
    (afterwards,) = metrics(tmp_path, "eval_metrics.json")
    during = next(x for key, x in metrics(tmp_path)[-1].items() if key.endswith("lm_loss_PPL"))
    assert afterwards["lm_loss_PPL"] == during
    with pytest.raises(HubError, match="would load another model.*layernorm_f"):
        save_pretrained(open_run(tmp_path).model, tmp_path / "out")


def test_a_part_that_computes_the_same_exports_with_a_warning(tmp_path):
    class OwnSiLU(nn.Module):
        def forward(self, x):
            return x / (1 + flow.exp(-x))

    model = load_pretrained(TINY / "llama").train()
    model.model.layers[0].mlp.activation_func = OwnSiLU()
    with logged(logging.WARNING) as warnings:
        save_pretrained(model, tmp_path)
    assert len(warnings) == 1 and "your own code in model.layers.0.mlp.activation_func" in warnings[0]
    assert model.training and error(load_pretrained(tmp_path), "llama") < 1e-5


def test_a_model_in_half_precision_exports_and_stays_as_it_was(tmp_path):
    model = load_pretrained(TINY / "gpt2").half()
    before = list(model.parameters())
    save_pretrained(model, tmp_path)
    assert all(a is b and a.dtype == flow.float16 for a, b in zip(before, model.parameters(), strict=True))
    assert error(load_pretrained(tmp_path), "gpt2") < 1e-2


@pytest.mark.parametrize(
    ("name", "config", "their_last_scores"),
    [
        ("gpt2", dict(num_attention_heads=2), [0.113585, -0.099805, 0.029000]),
        ("gpt2", dict(is_causal=True), [-0.041343, -0.106929, -0.191659]),
        ("distilbert", dict(num_attention_heads=2), [0.767544, -1.352150, -0.550316]),
        ("llama", dict(rope_scaling=dict(rope_type="default")), [0.859627, 0.599044, -0.110681]),
        ("llama", dict(is_causal=True, layer_types=["full_attention"] * 2), [0.878024, 0.699176, -0.040418]),
        ("bert", dict(is_causal=False), [0.188863, -1.364691, 0.788451]),
    ],
)
def test_a_key_is_honoured(name, config, their_last_scores, tmp_path):
    with logged(logging.WARNING) as warnings:
        model = load_pretrained(edited(name, tmp_path, **config))
    np.testing.assert_allclose(scores(model, expected(name)[0])[0, -1, :3], their_last_scores, atol=1e-5)
    assert not warnings


def test_the_aliases_of_t5(tmp_path):
    aliases = dict(hidden_size=16, num_attention_heads=4, num_hidden_layers=2, head_dim=6)
    folder = edited("t5", tmp_path, d_model=8, num_heads=2, num_layers=1, d_kv=12, **aliases)
    assert error(load_pretrained(folder), "t5") < 1e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, "is_causal", False) for name in ("gpt2", "llama", "t5", "roberta-causal")),
        *((name, "is_causal", True) for name in ("bert", "distilbert", "roberta", "t5", "vit")),
        ("roberta-causal", "is_decoder", False),
        ("gpt2", "sliding_window", 4),
        ("llama", "attention_chunk_size", 4),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("t5", "tie_encoder_decoder", True),
        ("bert", "transformers_weights", "other.safetensors"),
        ("bert", "configuration_files", ["config.5.0.0.json"]),
        ("bert-classifier", "problem_type", "ranking"),
    ],
)
def test_a_key_is_refused(name, key, value, tmp_path):
    with pytest.raises(HubError, match=f"sets {key} to"):
        load_pretrained(edited(name, tmp_path, **{key: value}))


def loss_of(model, name, labels):
    fields = {RENAMED.get(key, key): placed(x) for key, x in expected(name)[0].items()}
    return parallel.tton(model(**fields, labels=placed(labels))["cls_loss"])


@pytest.mark.parametrize(
    ("name", "multi_label", "regression"),
    [
        ("bert-classifier", 0.652919, 0.402911),
        ("roberta-classifier", 0.572421, 0.287445),
        ("distilbert-classifier", 0.703245, 0.876490),
        ("vit", 0.727248, 0.955516),
    ],
)
def test_problem_type_chooses_the_loss_and_is_exported(name, multi_label, regression, tmp_path):
    labels = np.array([[1, 0, 1], [0, 0, 1]])
    for kind, theirs in dict(multi_label_classification=multi_label, regression=regression).items():
        model = load_pretrained(edited(name, tmp_path / kind, problem_type=kind))
        for typed in labels, labels.astype(np.float32):
            assert loss_of(model, name, typed) == pytest.approx(theirs, abs=1e-5)
        with pytest.raises(DataError, match="give the model problem_type=None"):
            loss_of(model, name, np.array([2, 0]))
        save_pretrained(model, tmp_path / kind / "out")
        assert config_of(tmp_path / kind / "out")["problem_type"] == kind


def test_problem_type_with_a_new_head(tmp_path):
    def loaded(stored_type, name="bert-classifier", **options):
        return load_pretrained(edited(name, tmp_path, problem_type=stored_type), **options).problem_type

    many = "multi_label_classification"
    assert loaded(many, num_labels=5) == loaded(many, "bert", num_labels=5) == many
    assert loaded(None, problem_type=many) == many
    assert loaded(many, problem_type=None) is loaded("single_label_classification", num_labels=1) is None
    with pytest.raises(ConfigError, match="problem_type is 'multi'"):
        models.VisionTransformer(DictConfig(dict(depth=0, problem_type="multi")))
