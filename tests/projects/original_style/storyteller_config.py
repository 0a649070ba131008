from omegaconf import DictConfig

from libai.config import LazyCall, get_config
from tests.projects.original_style.storyteller import Storyteller

train = get_config("common/train.py").train

cfg = DictConfig(
    dict(
        vocab_size=37,
        hidden_size=16,
        ffn_hidden_size=64,
        num_attention_heads=4,
        hidden_layers=2,
        max_seq_length=12,
        # The original's configs list every option of generation, whether it is in use or not.
        is_encoder_decoder=False,
        max_length=10,
        min_length=0,
        do_sample=False,
        early_stopping=False,
        num_beams=1,
        num_beam_groups=1,
        diversity_penalty=0.0,
        temperature=0.9,
        top_k=50,
        top_p=0.6,
        typical_p=1.0,
        repetition_penalty=1.0,
        length_penalty=1.0,
        no_repeat_ngram_size=0,
        encoder_no_repeat_ngram_size=0,
        num_return_sequences=1,
        output_scores=False,
        forced_bos_token_id=None,
        use_cache=True,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        pretrained_model_path=None,
    )
)
model = LazyCall(Storyteller)(cfg=cfg)
