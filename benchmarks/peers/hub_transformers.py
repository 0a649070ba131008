"""transformers' side of benchmarks/hub_agreement.py, and the maker of tests/hub/tiny.

hub_transformers.py check FOLDER   the outputs of each case in FOLDER/cases.json, and of its exports
hub_transformers.py tiny FOLDER    small random models, each with inputs and outputs in expected.safetensors
hub_transformers.py own FOLDER     the same, of the families that tests/hub/own_architectures.py registers
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import transformers

_BERT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=4, intermediate_size=24)
_TEXT = dict(_BERT, vocab_size=37, max_position_embeddings=12)
_DISTIL = dict(vocab_size=37, dim=16, n_layers=2, n_heads=4, hidden_dim=24, max_position_embeddings=12)
_T5 = dict(vocab_size=37, d_model=16, d_kv=6, d_ff=24, num_heads=4, num_layers=2, decoder_start_token_id=0)
_T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=6)
_LABELS = dict(id2label={0: "no", 1: "maybe", 2: "yes"})
_GPT = dict(vocab_size=37, n_embd=16, n_layer=2, n_head=4, n_positions=12, bos_token_id=1, eos_token_id=2)
_ROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=50.0))
_SWIN = dict(_LABELS, image_size=16, patch_size=2, embed_dim=6, window_size=4, mlp_ratio=2.0)
_PADDED = dict(image_size=[16, 20], window_size=3, qkv_bias=False)
TINY = {
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "bert": ("BertForPreTraining", _TEXT),
    "bert-classifier": ("BertForSequenceClassification", _TEXT | _LABELS),
    "megatron-bert": ("MegatronBertForPreTraining", _TEXT),
    "roberta": ("RobertaForMaskedLM", _TEXT),
    "roberta-causal": ("RobertaForCausalLM", dict(_TEXT, is_decoder=True)),
    "roberta-classifier": ("RobertaForSequenceClassification", _TEXT | _LABELS),
    "distilbert": ("DistilBertForMaskedLM", _DISTIL),
    "distilbert-classifier": ("DistilBertForSequenceClassification", _DISTIL | _LABELS),
    "llama": ("LlamaForCausalLM", dict(_TEXT | _ROPE, num_key_value_heads=2, head_dim=6)),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-gated": (
        "T5ForConditionalGeneration",
        dict(_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=1),
    ),
    "vit": ("ViTForImageClassification", dict(_BERT | _LABELS, image_size=8, patch_size=4)),
    "swin": ("SwinForImageClassification", dict(_SWIN, depths=[2, 2], num_heads=[2, 3])),
    "swin-padded": (
        "SwinForImageClassification",
        dict(
            _SWIN | _PADDED,
            depths=[2, 2],
            num_heads=[1, 2],
            layer_norm_eps=0.01,
            use_absolute_embeddings=True,
        ),
    ),
    "swinv2": (
        "Swinv2ForImageClassification",
        # Narrower heads, with a scale of 100, put transformers' own float32 scores 1e-4 from its float64 ones.
        dict(
            _SWIN,
            embed_dim=16,
            depths=[2, 1],
            num_heads=[2, 1],
            window_size=6,
            pretrained_window_sizes=[3, 0],
        ),
    ),
    "swinv2-wide": (
        "Swinv2ForImageClassification",
        dict(_SWIN | _PADDED, depths=[2], num_heads=[2], hidden_act="relu"),
    ),
}
_DECODER = dict(_TEXT | _ROPE, num_key_value_heads=2, bos_token_id=1, eos_token_id=2, pad_token_id=None)
OWN = {
    "qwen3": ("Qwen3ForCausalLM", dict(_DECODER, head_dim=6, tie_word_embeddings=True)),
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
}


def scores(model, inputs):
    tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
    if "pixel_values" in tensors:
        tensors["pixel_values"] = tensors["pixel_values"].to(model.dtype)
    with torch.no_grad():
        outputs = model.eval()(**tensors)
    return (outputs.logits if "logits" in outputs else outputs.prediction_logits).numpy()


def load(source, whole):
    name = transformers.AutoConfig.from_pretrained(source).architectures[0]
    model, report = getattr(
        transformers, name.replace("T5WithLMHeadModel", "T5ForConditionalGeneration")
    ).from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not (whole and report["unexpected_keys"]), (source, report)
    return model


def check(folder):
    for case, source in json.loads((folder / "cases.json").read_text()).items():
        inputs = safetensors.numpy.load_file(folder / case / "inputs.safetensors")
        for export in sorted((folder / case).glob("export-*")):
            np.save(folder / case / f"from-{export.name}.npy", scores(load(export, True), inputs))
        model = load(source, False)
        np.save(folder / case / "float32.npy", scores(model, inputs))
        np.save(folder / case / "float64.npy", scores(model.double(), inputs))
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")


def tiny(folder, cases=TINY):
    for name, (class_name, settings) in cases.items():
        torch.manual_seed(0)
        cls, random = getattr(transformers, class_name), np.random.default_rng(0)
        model = cls(cls.config_class(**settings))
        if name == "t5-gated":  # as in T5 1.1; transformers 5 ties the head of a new model regardless
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for key, parameter in model.named_parameters():  # equal norms and zero biases would hide a mix-up
            is_scale = parameter.ndim == 1 and key.endswith("weight")
            parameter.data = torch.randn_like(parameter) * 0.2 + is_scale
            if key.endswith("logit_scale"):  # from 5 to beyond SwinV2's cap of 100
                parameter.data += torch.linspace(1.6, 5.0, len(parameter)).reshape(-1, 1, 1)
        model.save_pretrained(folder / name)
        (folder / name / "generation_config.json").unlink(missing_ok=True)
        mask = (np.arange(8) < np.array([[8], [5]])).astype(np.int64)
        ids = np.where(mask, random.integers(3, 37, (2, 8)), int("roberta" in name))
        inputs = dict(input_ids=ids, attention_mask=mask)
        if name.startswith(("bert", "megatron")):
            inputs["token_type_ids"] = random.integers(0, 2, (2, 8))
        elif name.startswith("t5"):
            inputs["decoder_input_ids"] = random.integers(3, 37, (2, 6))
        elif name == "vit":
            inputs = dict(pixel_values=random.standard_normal((2, 3, 8, 8), np.float32))
        elif name.startswith("swin"):
            size = np.broadcast_to(settings["image_size"], 2)
            inputs = dict(pixel_values=random.standard_normal((2, 3, *size), np.float32))
        expected = {**inputs, "scores": scores(load(folder / name, True), inputs)}
        safetensors.numpy.save_file(expected, folder / name / "expected.safetensors")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    {"check": check, "tiny": tiny, "own": lambda folder: tiny(folder, OWN)}[sys.argv[1]](Path(sys.argv[2]))
