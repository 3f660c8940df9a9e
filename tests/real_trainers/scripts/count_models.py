"""Prints the default config of several of transformers' models, and counts from the models themselves."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

DENSE = "llama", "gpt2", "gpt_neox", "qwen3", "gemma2", "mistral", "opt"
ROUTED = "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "deepseek_v3", "jamba"

models = {}
for kind in (*DENSE, *ROUTED):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    embedding = sum(table.numel() for table in tables | {model.get_output_embeddings().weight})
    routed = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "conv" not in name]
    idle = sum(weight.numel() * (1 - config.num_experts_per_tok / len(weight)) for weight in routed)
    models[kind] = {
        "config": json.loads(config.to_json_string()),
        "counted": model.num_parameters(exclude_embeddings=True),
        "embedding": embedding,
        "non_embedding": model.num_parameters() - embedding - idle,
    }
print(json.dumps(models))
