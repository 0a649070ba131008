"""LoRA on a GPT, whose linear layers leave their biases to fused kernels."""

from tests.tiny import lora

from .gpt_sgd import dataloader, dropout, graph, model, optim, train  # noqa: F401

model._target_ = lora.build_gpt
model.cfg.hidden_layers = 2
