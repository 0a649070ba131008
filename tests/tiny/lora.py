"""LoRA as PyTorch users write it, with no thought of layouts or of fused biases."""

from oneflow import nn

from libai import layers, models


class LoRA(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 0.5


def with_lora(model, wrapper=LoRA):
    """Freeze `model`, and wrap each of its linear layers."""
    for parameter in model.parameters():
        parameter.requires_grad = False
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, layers.Linear):
                setattr(parent, name, wrapper(child))
    return model


def build_llama(cfg):
    return with_lora(models.LlamaForCausalLM(cfg))


def build_gpt(cfg):
    return with_lora(models.GPTForPreTraining(cfg))
