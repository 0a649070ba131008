import numpy as np
import pytest
from omegaconf import DictConfig

from libai.errors import DataError
from libai.models import GPTForPreTraining, GPTModel
from libai.utils import distributed as dist
from tests.layers import numpy_layers as ref
from tests.layers.numpy_layers import check, placed, under

SIZES = dict(
    hidden_layers=2, vocab_size=11, hidden_size=8, ffn_hidden_size=12, num_attention_heads=2, max_seq_length=6
)
IDS = np.array([[1, 4, 4, 10, 0], [7, 2, 9, 3, 5]])
LABELS = np.array([[4, -100, 10, 0, 1], [-100, -100, -100, 5, 8]])


def logits(w, input_ids):
    table = w["embeddings.token_embeddings.weight"]
    x = table[input_ids] + w["embeddings.position_embeddings.weight"][: input_ids.shape[1]]
    for index in range(2):
        x = ref.block(under(w, f"transformer.layers.{index}"), x, 2, causal=True)
    return ref.layer_norm(under(w, "transformer.layernorm_f"), x) @ table.T


def test_logits_and_gradients_equal_numpy():
    check(GPTModel(**SIZES), logits, dict(input_ids=IDS))


def test_loss_is_the_mean_over_scored_tokens():
    def loss(w, input_ids, labels):
        return ref.token_losses(logits(under(w, "GPT_model"), input_ids), labels).sum() / 6

    model = GPTForPreTraining(DictConfig(SIZES))
    check(model, loss, dict(input_ids=IDS, labels=LABELS), lambda **batch: model(**batch)["lm_loss"])
    assert list(model(placed(IDS))) == ["prediction_scores"]


@pytest.mark.parametrize("fusion", [False, True])
def test_attention_is_causal(fusion):
    model, changed = GPTModel(**SIZES, scale_mask_softmax_fusion=fusion), IDS.copy()
    changed[:, 3] = 6
    before, after = (dist.tton(model(placed(ids))) for ids in (IDS, changed))
    assert (before[:, :3] == after[:, :3]).all()
    assert (before[:, 3:] != after[:, 3:]).any(-1).all()


def test_the_head_has_no_weight_of_its_own():
    names = list(GPTModel(**SIZES).state_dict())
    assert len(names) == 2 + 2 * 12 + 2 and not any("lm_head" in name for name in names)
    trained = [name for name, p in GPTModel(**SIZES, bias=False).named_parameters() if p.requires_grad]
    assert len(trained) == 2 + 2 * 6 + 1 and all(name.endswith("weight") for name in trained)


def test_too_long_an_input_is_named():
    with pytest.raises(DataError, match="max_seq_length=6"):
        GPTModel(**SIZES)(placed(np.zeros((1, 7), np.int64)))
