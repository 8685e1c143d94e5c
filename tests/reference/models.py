"""Small random-weight models, written by transformers in each layout that Rubrium must read."""

import json
from copy import deepcopy
from importlib.metadata import distribution
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
CORPUS = ["Yes", "No", "yes", "no", "The answer to the task is in a sentence about the sea, and it has words."] * 4
SHAPE = {
    "vocab_size": 352,  # more than the tokenizer has, as in Qwen
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 2000.0, "factor": 2.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.5],
    "long_factor": [2.0, 4.0, 8.0],
}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
# Shorter than the tests' prompts and outputs, and no multiple of a page.
WINDOW = {"sliding_window": 21}
LOCAL_AND_GLOBAL = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": YARN_ROPE,
    },
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 30}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}

# name: (architecture, chat template, settings)
MODELS = {
    "llama": ("llama", "llama3_2", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-old": ("llama", "llama3_1", {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", "qwen2_5", {"rope_parameters": YARN_ROPE}),
    "qwen2-old": ("qwen2", "deepseek_r1_distill", {"rope_parameters": YARN_ROPE, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 16}),
    "qwen2-sliding": ("qwen2", "qwen2_5", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "smollm3": ("smollm3", "smollm3", {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", "olmo3_instruct", {}),
    "olmo3": ("olmo3", "olmo3_instruct", LOCAL_AND_GLOBAL),
    "granite": ("granite", "qwen2", MULTIPLIERS | {"tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", "qwen2", MULTIPLIERS | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "mistral": ("mistral", "mistral_7b_v0_3", WINDOW | {"head_dim": 16}),
    "phi3": ("phi3", "phi3_5", WINDOW),
    "phi4-mini": ("phi3", "phi4_mini", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1024}),
    "gemma3": ("gemma3_text", "gemma3", GEMMA | LOCAL_AND_GLOBAL),
    "gemma3-old": ("gemma3_text", "gemma3", GEMMA | LOCAL_AND_GLOBAL),
    "qwen3-moe": ("qwen3_moe", "qwen3", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", "qwen3", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-wide": ("qwen3", "qwen3", {"head_dim": 16, "vocab_size": 100_000, "tie_word_embeddings": True}),
}


def make_tokenizer(template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    source = Path(distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")).read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=CONTROLS[0], eos_token="<|im_end|>", chat_template=source
    )


def verdict_tokens(tokenizer):
    """The ids that mean yes, and those that mean no, found by decoding the whole vocabulary."""
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    found = []
    for word in ["Yes", "No"]:
        spellings = {word, word.lower(), word.upper()}
        ids = {token for token, text in enumerate(texts) if text.removeprefix(" ") in spellings}
        # A tokenizer that splits the word starts a reply with its first piece.
        found.append(sorted(ids | {tokenizer.encode(word, add_special_tokens=False)[0]}))
    return found


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def to_old_layout(folder):
    def edit_config(config):
        rope = config.pop("rope_parameters")
        # Configs from before 2024 say `type`, which transformers no longer reads beside a local RoPE.
        type_key = "rope_type" if "full_attention" in rope else "type"
        if "full_attention" in rope:
            del config["layer_types"]
            config.update(rope_local_base_freq=rope["sliding_attention"]["rope_theta"], sliding_window_pattern=2)
            rope = rope["full_attention"]
        config.update(rope_theta=rope.pop("rope_theta"), torch_dtype=config.pop("dtype"))
        config["rope_scaling"] = {type_key: rope.pop("rope_type"), **rope}

    template = folder / "chat_template.jinja"
    edit_json(folder / "config.json", edit_config)
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(chat_template=template.read_text()))
    template.unlink()


def make(name, folder):
    architecture, template, settings = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **deepcopy(SHAPE | settings)))
    with torch.no_grad():
        # Fresh biases are 0 and fresh norms 1, which would hide a mistake in either.
        for parameter_name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in parameter_name and architecture != "gemma3_text"), 0.15)
    model.generation_config = GenerationConfig(eos_token_id=[0, 3])
    is_old = name.endswith("-old")
    model.to(torch.bfloat16 if is_old else torch.float32).save_pretrained(folder, max_shard_size="80KB")
    make_tokenizer(template).save_pretrained(folder)
    if is_old:
        to_old_layout(folder)
