"""The shapes of the models that the large recipes name, as folders with a config, a tokenizer and no weights."""

from transformers import AutoConfig

from tests import tiny

COMMON = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40960}
DENSE = COMMON | {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
SHAPES = {
    "4B": DENSE | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "8B": DENSE | {"hidden_size": 4096, "intermediate_size": 12288},
    "30B-A3B": COMMON
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}


def save(folder, size, **changes):
    AutoConfig.for_model(**SHAPES[size] | {"dtype": "bfloat16", "eos_token_id": tiny.EOS} | changes).save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
