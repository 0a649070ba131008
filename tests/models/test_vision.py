"""Swin, SwinV2 and ResMLP on one rank. tests/hub also compares the two Swins with transformers."""

import math
import re

import numpy as np
import pytest
from omegaconf import DictConfig

from libai import models, parallel
from libai.config import LazyCall, get_config, instantiate
from libai.config.python_files import SHIPPED
from libai.errors import ConfigError, HubError, HubUnreachableError
from libai.hub import load_pretrained, save_pretrained
from libai.layers import RMSLayerNorm, SoftTargetCrossEntropy
from libai.layers.initializers import Normal, without_random_init
from libai.layers.recompute import find_blocks
from libai.models import utils
from libai.runtime import flow
from tests.hub.cases import TINY, edited, error, expected, scores
from tests.kernels import reference as R

IMAGES = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
SWIN = dict(
    img_size=8, patch_size=1, embed_dim=6, depths=[2, 2], num_heads=[2, 3], window_size=4, num_classes=5
)
RESMLP = dict(img_size=8, patch_size=4, embed_dim=6, depth=2, num_classes=5)
MODELS = [(models.SwinTransformer, SWIN), (models.SwinTransformerV2, SWIN), (models.ResMLP, RESMLP)]


def placed(array):
    return flow.tensor(array).to_global(placement=parallel.get_layer_placement(0), sbp=parallel.sbp())


def state_of(model):
    return {name: parallel.tton(tensor) for name, tensor in model.state_dict().items()}


def test_resmlp_computes_the_papers_formula():
    model = models.ResMLP(**RESMLP)
    for parameter in model.parameters():
        Normal(0.5)(parameter)
    weights = {name: value.astype(np.float64) for name, value in state_of(model).items()}

    def affine(x, name):
        return x * weights[f"{name}.alpha"] + weights[f"{name}.beta"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    patches = IMAGES.reshape(3, 3, 2, 4, 2, 4)
    x = np.einsum("bcyixj,dcij->byxd", patches, weights["patch_embed.proj.weight"]).reshape(3, 4, 6)
    x = x + weights["patch_embed.proj.bias"]
    for block in "blocks.0.", "blocks.1.":
        mixed = linear(affine(x, block + "norm1").swapaxes(1, 2), block + "attn").swapaxes(1, 2)
        x = x + weights[block + "gamma_1"] * mixed
        inner = R.gelu(linear(affine(x, block + "norm2"), block + "mlp.dense_h_to_4h"))
        x = x + weights[block + "gamma_2"] * linear(inner, block + "mlp.dense_4h_to_h")
    np.testing.assert_allclose(
        scores(model, dict(images=IMAGES)), linear(affine(x, "norm").mean(1), "head"), atol=1e-5
    )


@pytest.mark.parametrize("model_class, settings", MODELS)
def test_training_gives_the_loss_and_evaluation_the_scores(model_class, settings):
    settings, labels = dict(settings, drop_path_rate=0.0), np.array([4, 0, 2])
    model = model_class(DictConfig(settings))
    outputs = model.eval()(placed(IMAGES), placed(labels))
    assert list(outputs) == list(model.train()(placed(IMAGES))) == ["prediction_scores"]
    wanted = R.cross_entropy(parallel.tton(outputs["prediction_scores"]), labels).mean()
    ((name, loss),) = model(placed(IMAGES), placed(labels)).items()
    assert name == "losses" and parallel.tton(loss) == pytest.approx(wanted, abs=1e-6)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())

    cfg = DictConfig(
        dict(settings, loss_func=LazyCall(SoftTargetCrossEntropy)()), flags={"allow_objects": True}
    )
    own = model_class(cfg)
    own.load_state_dict(model.state_dict())
    doubled = own(placed(IMAGES), placed(2 * np.eye(5, dtype=np.float32)[labels]))["losses"]
    assert parallel.tton(doubled) == pytest.approx(2 * wanted, abs=1e-6)


@pytest.mark.parametrize("name", ["swin-padded", "swinv2"])
def test_gradients_agree_with_the_slope_of_the_scores(name):
    model, (inputs, _) = load_pretrained(TINY / name), expected(name)
    model(placed(inputs["pixel_values"]))["prediction_scores"].sum().backward()
    for key, parameter in model.named_parameters():
        if re.search(
            r"0\.blocks\.1\.attn\.(qkv.weight|rel|logit|cpb_mlp.2|q_bias)|patch_embed.proj.bias", key
        ):
            value, gradient, totals = parallel.tton(parameter).copy(), parallel.tton(parameter.grad), []
            for step in 1e-3, -1e-3, 0:
                with flow.no_grad():
                    parameter.copy_(placed(value + step * gradient / np.linalg.norm(gradient)))
                totals.append(scores(model, inputs).sum(dtype=np.float64))
            assert (totals[0] - totals[1]) / 2e-3 == pytest.approx(
                np.linalg.norm(gradient), rel=0.02, abs=5e-4
            ), key


def test_the_tensors_have_the_originals_names_and_first_values():
    first, second = (state_of(cls(**SWIN)) for cls in (models.SwinTransformer, models.SwinTransformerV2))
    block = "layers.0.blocks.1."
    own = {key.removeprefix(block) for key in first.keys() ^ second.keys() if key.startswith(block)}
    names = "qkv.bias relative_position_bias_table logit_scale q_bias v_bias relative_coords_table"
    names += " cpb_mlp.0.weight cpb_mlp.0.bias cpb_mlp.2.weight"
    assert own == {f"attn.{name}" for name in names.split()}
    assert [key for key in first if key.endswith("attn_mask")] == [block + "attn_mask"]
    assert first[block + "attn_mask"].shape == (4, 16, 16) and set(first[block + "attn_mask"].flat) == {
        0,
        -100,
    }
    assert first[block + "attn.relative_position_index"][0, :5].tolist() == [24, 23, 22, 21, 17]
    np.testing.assert_allclose(second[block + "attn.logit_scale"], np.full((1, 2, 1, 1), math.log(10)))
    assert first[block + "norm1.weight"].all() and not second[block + "norm1.weight"].any()
    assert first["layers.1.blocks.0.mlp.dense_h_to_4h.weight"].std() == pytest.approx(0.02, rel=0.15)


def test_layers_and_drop_path_count_the_blocks_of_all_stages():
    model = models.SwinTransformer(**SWIN, drop_path_rate=0.3)
    blocks = [block for stage in model.layers for block in stage.blocks]
    assert [block.layer_idx for block in blocks] == [0, 1, 2, 3]
    assert [block.drop_path.drop_prob for block in blocks] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert find_blocks(model) == [f"layers.{stage}.blocks.{i}" for stage in (0, 1) for i in (0, 1)]
    resmlp = models.ResMLP(**RESMLP, drop_path_rate=0.3)
    assert [block.drop_path.drop_prob for block in resmlp.blocks] == [0.3, 0.3]


def test_qk_scale_is_the_factor_on_the_scores():
    stored, (inputs, _) = load_pretrained(TINY / "swin"), expected("swin")
    assert error(load_pretrained(TINY / "swin", qk_scale=5.0), "swin") > 1e-3
    scaled = load_pretrained(TINY / "swin", qk_scale=0.5)
    for name, parameter in stored.named_parameters():
        if "qkv" in name:  # the first third of the rows are the queries
            value = parallel.tton(parameter).copy()
            value[: len(value) // 3] *= 0.5 * math.sqrt(3 if name.startswith("layers.0") else 4)
            with flow.no_grad():
                parameter.copy_(placed(value))
    np.testing.assert_allclose(scores(scaled, inputs), scores(stored, inputs), atol=1e-5)


@pytest.mark.parametrize(
    "name, millions",
    [
        ("swin/swin_tiny_patch4_window7_224", 28.3),
        ("swinv2/swinv2_tiny_patch4_window8_256", 28.3),
        ("resmlp/resmlp_12", 15.4),
    ],
)
def test_the_smallest_configs_have_their_published_sizes(name, millions):
    with without_random_init():
        model = instantiate(get_config(f"common/models/{name}.py").model)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_each_swin_config_is_what_its_name_says():
    files = sorted(SHIPPED.glob("common/models/swin*/*.py"))
    assert len(files) == 13
    for file in files:
        cfg = get_config(str(file.relative_to(SHIPPED))).model.cfg
        size = {(96, 6): "tiny", (96, 18): "small", (128, 18): "base", (192, 18): "large"}[
            cfg.embed_dim, cfg.depths[2]
        ]
        heads = {32: "", 24: "_c24"}[cfg.embed_dim // cfg.num_heads[0]]
        assert file.stem == f"{file.parent.name}_{size}{heads}_patch4_window{cfg.window_size}_{cfg.img_size}"


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(num_heads=[4, 3]), "gives 4 heads to a stage of width 6"),
        (dict(num_heads=[2]), "Each stage needs"),
        (dict(qk_scale=1.0), "does not take qk_scale. It takes .*img_size"),
        (dict(img_size=9), "multiple of 2 patches"),
        (dict(patch_size=3), "does not divide img_size"),
        (dict(pretrained_window_sizes=[0]), "an entry for each of the 2 stages"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        models.SwinTransformerV2(**SWIN | change)


@pytest.mark.parametrize(
    "model_class, change, named",
    [
        (models.SwinTransformer, dict(qk_scale=0.3), "qk_scale=0.3"),
        (models.SwinTransformer, dict(patch_norm=False), "patch_norm=False"),
        (models.SwinTransformer, dict(window_size=8), "window_size=8 on a last stage of 4 x 4"),
        (models.SwinTransformer, dict(norm_layer=RMSLayerNorm), "norm_layer"),
        (models.SwinTransformerV2, dict(ape=True), "ape=True"),
        (models.SwinTransformerV2, dict(img_size=[16, 8]), "a last stage of 8 x 4"),
    ],
)
def test_what_transformers_would_compute_differently_is_not_exported(model_class, change, named, tmp_path):
    with pytest.raises(HubError, match=named):
        save_pretrained(model_class(**SWIN | change), tmp_path)


@pytest.mark.parametrize(
    "config, message",
    [
        (dict(depths="2"), "depths is '2'"),
        (dict(image_size=[16]), "one or two"),
        (dict(image_size=[32, 16]), "tall"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(config, message, tmp_path):
    with pytest.raises(HubError, match=message):
        load_pretrained(edited("swinv2", tmp_path, **config))


@pytest.mark.parametrize(
    "name, config, from_hub, from_checkpoint",
    [
        ("swin", "swin_tiny_patch4_window7_224", utils.SwinLoaderHuggerFace, utils.SwinLoaderLiBai),
        ("swinv2", "swinv2_tiny_patch4_window8_256", utils.SwinV2LoaderHuggerFace, utils.SwinV2LoaderLiBai),
    ],
)
def test_the_originals_loaders(name, config, from_hub, from_checkpoint, tmp_path):
    cfg = get_config(f"common/models/{name}/{config}.py")
    model = from_hub(cfg.model._target_, cfg.cfg, TINY / name).load()
    assert error(model, name) < 1e-5
    flow.save(model.state_dict(), str(tmp_path / "model"), global_dst_rank=0)
    again, report = from_checkpoint(
        cfg.model._target_, cfg.cfg, tmp_path / "model", output_loading_info=True
    ).load()
    assert error(again, name) < 1e-5 and not any(report.values())


def test_the_published_swin_tiny():
    try:
        model = load_pretrained("microsoft/swin-tiny-patch4-window7-224")
    except HubUnreachableError as reason:
        pytest.skip(str(reason))
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    # The first logits of transformers 5.27.1 for the same array.
    theirs = [-0.182506, 0.095892, 0.149477, 0.204251, 0.127248]
    np.testing.assert_allclose(scores(model, dict(images=image))[0, :5], theirs, atol=1e-4)
    assert (model.pretrained.new, model.pretrained.unused) == ((), ())


VIT = dict(img_size=8, patch_size=4, embed_dim=6, depth=2, num_classes=5)


@pytest.mark.parametrize("model_class, settings", [*MODELS, (models.VisionTransformer, VIT)])
def test_a_subclass_can_call_the_default_loss_and_initialise_again(model_class, settings):
    model, labels = model_class(**settings, drop_path_rate=0.0), placed(np.array([4, 0, 2]))
    with flow.no_grad():
        model.head.bias.fill_(1.0)
    model.apply(model._init_weights)
    assert not parallel.tton(model.head.bias).any() and model.embed_dim == 6
    own = model.loss_func(model.forward_head(model.forward_features(placed(IMAGES))), labels)
    (usual,) = model(placed(IMAGES), labels).values()
    assert parallel.tton(own) == parallel.tton(usual)


def test_the_blocks_can_be_called_as_a_whole_also_in_a_graph():
    class Whole(models.ResMLP):
        def forward_features(self, x):
            return self.blocks(self.patch_embed(x))

    usual, whole = models.ResMLP(**RESMLP, init_scale=1.0).eval(), Whole(**RESMLP).eval()
    whole.load_state_dict(usual.state_dict())
    graph = utils.GraphBase(whole, is_train=False)
    graph.required = True
    for each in whole, graph:
        found = parallel.tton(each(images=placed(IMAGES))["prediction_scores"])
        np.testing.assert_allclose(found, scores(usual, dict(images=IMAGES)), atol=1e-6)
