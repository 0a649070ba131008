"""Models that configs may name, but that cannot be built."""

from typing import Any

from libai.errors import ConfigError
from libai.runtime import nn


class _Unavailable(nn.Module):
    name: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            f"{self.name} is not available yet. For images, use libai.models.VisionTransformer "
            "(configs/common/models/vit/)."
        )


class SwinTransformer(_Unavailable):
    name = "Swin (SwinTransformer)"


class SwinTransformerV2(_Unavailable):
    name = "SwinV2 (SwinTransformerV2)"


class ResMLP(_Unavailable):
    name = "ResMLP"
