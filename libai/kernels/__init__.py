"""Every fast op, as a function of local, global or lazy tensors. See docs/kernels.md."""

from libai.kernels.attend import attention
from libai.kernels.basic import bias_add, bias_gelu, layer_norm, rms_norm, softmax, sum_of_squares, swiglu
from libai.kernels.loss import cross_entropy, head_cross_entropy
from libai.kernels.masks import DropoutKey, bias_dropout_add, dropout
from libai.kernels.rotate import rotary

__all__ = [
    "DropoutKey",
    "attention",
    "bias_add",
    "bias_dropout_add",
    "bias_gelu",
    "cross_entropy",
    "dropout",
    "head_cross_entropy",
    "layer_norm",
    "rms_norm",
    "rotary",
    "softmax",
    "sum_of_squares",
    "swiglu",
]
