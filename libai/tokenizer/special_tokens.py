"""A tokenizer's special tokens as attributes, such as `pad_token` and `pad_token_id`.

Subclasses written for the original LiBai treat these in every way: they assign them, replace them with read-only
properties, or keep them under `_pad_token`. All of those reach the same value here.
"""

from collections.abc import Mapping
from typing import Any

from libai.errors import ConfigError
from libai.tokenizer.saved import SPECIAL_NAMES

TOKEN_KEYWORDS = (*SPECIAL_NAMES, "additional_special_tokens")


def _id_of(name: str) -> Any:
    """The id of the token in the attribute `name`, unless a subclass has assigned an id of its own."""

    def read(self: Any) -> int | None:
        if f"{name}_id" in vars(self):
            return vars(self)[f"{name}_id"]
        token = getattr(self, name)
        return None if token is None else self._id(token)

    return property(read, lambda self, value: vars(self).update({f"{name}_id": value}))


def _stored(name: str) -> property:
    """The instance's own value of `name`, even if a subclass has put a property in front of it."""
    return property(lambda self: vars(self).get(name), lambda self, value: vars(self).update({name: value}))


class SpecialTokens:
    bos_token: str | None = None
    eos_token: str | None = None
    unk_token: str | None = None
    sep_token: str | None = None
    pad_token: str | None = None
    cls_token: str | None = None
    mask_token: str | None = None
    eod_token: str | None = None
    additional_special_tokens: list[str]

    bos_token_id = _id_of("bos_token")
    eos_token_id = _id_of("eos_token")
    unk_token_id = _id_of("unk_token")
    sep_token_id = _id_of("sep_token")
    pad_token_id = _id_of("pad_token")
    cls_token_id = _id_of("cls_token")
    mask_token_id = _id_of("mask_token")
    eod_token_id = _id_of("eod_token")
    start_token_id = _id_of("start_token")
    end_token_id = _id_of("end_token")

    def _id(self, token: str) -> int:
        raise NotImplementedError

    @property
    def start_token(self) -> str | None:
        return vars(self).get("start_token") or self.bos_token or self.cls_token

    @start_token.setter
    def start_token(self, token: str | None) -> None:
        vars(self)["start_token"] = token

    @property
    def end_token(self) -> str | None:
        return vars(self).get("end_token") or self.eos_token or self.sep_token or self.eod_token

    @end_token.setter
    def end_token(self, token: str | None) -> None:
        vars(self)["end_token"] = token

    @property
    def additional_special_tokens_ids(self) -> list[int]:
        return [self._id(token) for token in self.additional_special_tokens]

    @property
    def special_tokens_map(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TOKEN_KEYWORDS if getattr(self, name)}

    @property
    def all_special_tokens(self) -> list[str]:
        named = [getattr(self, name) for name in SPECIAL_NAMES]
        return [token for token in dict.fromkeys([*named, *self.additional_special_tokens]) if token]

    @property
    def all_special_ids(self) -> list[int]:
        return [self._id(token) for token in self.all_special_tokens]

    def _set_special_tokens(self, tokens: Mapping[str, Any]) -> None:
        for name, value in tokens.items():
            if name == "additional_special_tokens":
                value = list(dict.fromkeys([*self.additional_special_tokens, *(value or ())]))
            elif name not in SPECIAL_NAMES or not isinstance(value, str | None):
                raise ConfigError(
                    f"{type(self).__name__} cannot take {name}={value!r}. Its special tokens are the strings "
                    f"{', '.join(SPECIAL_NAMES)} and the list additional_special_tokens."
                )
            declared = getattr(type(self), name, None)
            is_read_only = isinstance(declared, property) and declared.fset is None
            setattr(self, f"_{name}" if is_read_only else name, value)


for _name in TOKEN_KEYWORDS:
    setattr(SpecialTokens, f"_{_name}", _stored(_name))
