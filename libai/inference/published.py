"""What the files of a model in transformers' format say about its inputs and outputs."""

from typing import Any

from libai.config import try_get_key
from libai.data import transforms
from libai.errors import HubError
from libai.hub.export import GENERATION
from libai.hub.files import CONFIG
from libai.runtime import nn

PREPROCESSOR = "preprocessor_config.json"
_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


def published_token_ids(model: nn.Module) -> dict[str, Any]:
    """The special ids of a model from `load_pretrained`, as options of generation. Other models have none."""
    if (files := getattr(getattr(model, "pretrained", None), "files", None)) is None:
        return {}
    settings = {**files.json(CONFIG), **(files.json(GENERATION) if files.find(GENERATION) else {})}
    names = "bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id"
    # Some configs write -1 for a token that they lack.
    return {name: settings[name] for name in names if settings.get(name) not in (None, -1)}


def text_options(model: nn.Module, cfg: Any = None) -> dict[str, Any]:
    """The options of `generate` that a run's config, or else a published model's files, decide."""
    if try_get_key(cfg or {}, "train.output_dir") is not None or not hasattr(model, "pretrained"):
        length = try_get_key(cfg or {}, "model.cfg.max_seq_length")
        return {} if hasattr(model, "max_positions") else {"context": length}
    ids, names = (
        published_token_ids(model),
        {"eos_token_id": "stop_ids", "decoder_start_token_id": "start_id"},
    )
    return {ours: ids[theirs] for theirs, ours in names.items() if theirs in ids}


def published_transform(model: nn.Module) -> transforms.Compose | None:
    """How a model from `load_pretrained` wants its images, if its files say so."""
    files = getattr(getattr(model, "pretrained", None), "files", None)
    if files is None or not files.find(PREPROCESSOR):
        return None
    settings = files.json(PREPROCESSOR)
    size, resample = settings.get("size", 224), settings.get("resample", 2)
    size = size if isinstance(size, dict) else dict(height=size, width=size)
    unknown = {
        "size": size.keys() != {"height", "width"},
        "resample": resample not in _RESAMPLING,
        "do_center_crop": settings.get("do_center_crop"),
        "do_rescale": not settings.get("do_rescale", True),
        "rescale_factor": abs(settings.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6,
    }
    if key := next((key for key, differs in unknown.items() if differs), None):
        raise HubError(
            f"LiBai cannot follow {key}={settings[key]!r} in {files.name}/{PREPROCESSOR}. Pass transform=, a "
            "function from a Pillow image to an array [channels, height, width]."
        )
    steps: list[Any] = []
    if settings.get("do_resize", True):
        steps.append(transforms.Resize([size["height"], size["width"]], _RESAMPLING[resample]))
    if settings.get("do_normalize", True):
        steps.append(transforms.Normalize(settings.get("image_mean", 0.5), settings.get("image_std", 0.5)))
    return transforms.Compose(steps)
