"""LoRA on a Llama whose one key-value head serves query heads that divide among two tensor ranks."""

from tests.tiny import lora

from .llama import dataloader, dropout, graph, model, optim, train  # noqa: F401

model._target_ = lora.build_llama
model.cfg.update(num_attention_heads=4, num_key_value_heads=1)
