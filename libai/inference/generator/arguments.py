"""What a call of `Generator.generate` asks for, from its arguments and the model's `cfg`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from libai import parallel
from libai.config.names import parameters, takes_any_keyword
from libai.errors import ConfigError, DataError
from libai.inference import options as known
from libai.inference.arrays import to_array, to_tensor
from libai.inference.generator.generation_stopping_criteria import StoppingCriteriaList
from libai.inference.options import Options, read_options
from libai.inference.published import published_token_ids
from libai.inference.scoring import has_next_scores, is_encoder_decoder
from libai.runtime import flow

_DEFAULT_MAX_LENGTH = 20  # transformers'


def _setting(model: Any, name: str) -> Any:
    cfg = getattr(model, "cfg", None)
    return cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None)


def inputs_of(model: Any) -> set[str]:
    return set(parameters(type(model).forward)) - {"self"}  # the instance's own may be a wrapper


def has_encoder(model: Any) -> bool:
    return bool(_setting(model, "is_encoder_decoder")) or is_encoder_decoder(model)


def scores_by_itself(model: Any) -> bool:
    """Whether the model has LiBai's `next_scores`, and has not overridden how `Generator` prepares its inputs."""
    definitions = sum("prepare_inputs_for_generation" in vars(base) for base in type(model).__mro__)
    return definitions == 1 and has_next_scores(model)


def options_of(model: Any, given: Mapping[str, Any], from_cfg: Sequence[str] | None = None) -> Options:
    """The call's options win over those of `cfg`, and those over the special ids of a published model."""
    given = {name: value for name, value in given.items() if value is not None}
    # A `seed` in cfg is the model's own, and would make every call draw the same text.
    names = {*known.NAMES, *known.NOT_BUILT} - {"seed"} if from_cfg is None else from_cfg
    defaults = {name: value for name in names if (value := _setting(model, name)) is not None}
    defaults = {"do_sample": False, **published_token_ids(model), **defaults}
    if not {**defaults, **given}["do_sample"]:  # configs list sampling options whether or not they sample
        defaults = {name: value for name, value in defaults.items() if name not in known.SAMPLING}
    if defaults.get("pad_token_id") == -1:  # how some configs say that there is none
        del defaults["pad_token_id"]

    in_cfg = {name: defaults.pop(name) for name in ("max_new_tokens", "max_length") if name in defaults}
    if not given.keys() & {"max_new_tokens", "max_length"}:
        criteria = given.get("stopping_criteria")
        if isinstance(criteria, Sequence) and (by_criteria := StoppingCriteriaList(criteria).max_length):
            in_cfg = {"max_length": by_criteria}
        name, limit = next(iter(in_cfg.items()), ("max_length", _DEFAULT_MAX_LENGTH))
        given[name] = limit
    chosen = {**defaults, **given}
    if chosen.get("top_k") == 0:  # transformers' way to say that there is no limit
        del chosen["top_k"]
    if chosen["do_sample"] and "seed" not in chosen:
        chosen["seed"] = parallel.broadcast_py_object(int(flow.randint(0, 2**31 - 1, (1,)).item()))
    return read_options(chosen)


def id_rows(name: str, ids: Any) -> np.ndarray:
    try:
        rows = to_array(ids)
    except ValueError:
        raise DataError(
            f"The rows of {name} differ in length. Pad them, on the left for a decoder."
        ) from None
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "iu":
        raise DataError(f"{name} must be token ids [batch, length], not {rows.dtype} of shape {rows.shape}.")
    return rows.astype(np.int64)


def prompt_ids(inputs: Any, keywords: dict[str, Any], encodes: bool, options: Options) -> np.ndarray:
    """The prompts, which `keywords` may hold under forward's or transformers' name."""
    if encodes and "attention_mask" in keywords:  # transformers' name for the encoder's mask
        keywords.setdefault("encoder_attn_mask", keywords.pop("attention_mask"))
    named = [keywords.pop(name, None) for name in ("input_ids", "encoder_input_ids")[: 1 + encodes]]
    if len(given := [ids for ids in (inputs, *named) if ids is not None]) > 1:
        raise ConfigError("The prompts were given both as inputs and as input_ids. Give them once.")
    if given:
        return id_rows("inputs", given[0])
    if isinstance(encoded := keywords.get("encoder_outputs"), flow.Tensor):
        return np.full(tuple(encoded.shape)[:2], -1)  # only the shape counts, and no token equals these
    if options.bos_token_id is None:
        raise ConfigError("generate needs inputs, or else a bos_token_id to start from.")
    return np.array([[options.bos_token_id]])


def refuse_unknown(model: Any, keywords: Mapping[str, Any]) -> None:
    prepare, encodes = model.prepare_inputs_for_generation, has_encoder(model)
    takes = set(parameters(prepare))
    if scores_by_itself(model):
        takes = {"encoder_attn_mask" if encodes else "attention_mask"}
    elif encodes or takes_any_keyword(prepare):
        takes |= inputs_of(model)
    takes |= {"decoder_input_ids"} if encodes else set()
    for name, value in keywords.items():
        if value is not None and name not in takes:
            raise ConfigError(
                f"{name} is neither an option of generate nor an input that {type(model).__name__} takes there. "
                f"Those inputs are: {', '.join(sorted(takes))}."
            )


def prompt_mask(given: Any, name: str, ids: np.ndarray, options: Options) -> np.ndarray:
    """The caller's mask, or else one that hides the pad id, unless that also marks the end of a text."""
    if given is None:
        pad = options.pad_token_id
        return np.ones(ids.shape, bool) if pad is None or pad in options.eos_token_id else ids != pad
    mask = to_array(given) != 0
    if mask.ndim <= 2 and mask.shape != ids.shape:
        raise DataError(f"{name} has shape {mask.shape}, but the ids have {ids.shape}.")
    return mask


def decoder_prompts(given: Any, batch: int, options: Options) -> np.ndarray:
    if given is not None:
        return id_rows("decoder_input_ids", given)
    if options.start_id is None:
        raise ConfigError("An encoder-decoder needs decoder_start_token_id, as an option or in its cfg.")
    return np.full((batch, 1), options.start_id)


def as_global(value: Any) -> Any:
    is_local = isinstance(value, np.ndarray) or (isinstance(value, flow.Tensor) and value.is_local)
    return to_tensor(to_array(value)) if is_local else value
