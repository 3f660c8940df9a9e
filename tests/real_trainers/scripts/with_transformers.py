"""Llama with an untied head, or Mixtral, under Hugging Face's Trainer. It takes the Trainer's arguments."""

from dataclasses import dataclass

import torch
from common import VOCABULARY, crash_once, keep_truth, windows
from transformers import (
    AutoModelForCausalLM,
    HfArgumentParser,
    LlamaConfig,
    MixtralConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Options:
    width: int
    context: int = 32
    experts: int = 1
    tied: bool = False
    crash_at: int = 0
    save_model: bool = True


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == options.crash_at:
            crash_once(args.output_dir)


def collate(rows):
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


options, args = HfArgumentParser((Options, TrainingArguments)).parse_args_into_dataclasses()
set_seed(args.seed)
shape = {
    "vocab_size": VOCABULARY,
    "hidden_size": options.width,
    "intermediate_size": 4 * options.width,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": options.context,
    "tie_word_embeddings": options.tied,
}
if options.experts > 1:
    config = MixtralConfig(num_local_experts=options.experts, num_experts_per_tok=2, **shape)
else:
    config = LlamaConfig(**shape)
model = AutoModelForCausalLM.from_config(config)
training, held_out = windows(options.context)
trainer = Trainer(model, args, collate, train_dataset=training, eval_dataset=held_out, callbacks=[Crash])
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
loss = trainer.evaluate()["eval_loss"]
trainer.save_state()
if options.save_model:
    trainer.save_model()

tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
routed = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
batch = trainer.get_total_train_batch_size(args)
keep_truth(
    args.output_dir,
    loss=loss,
    steps=trainer.state.global_step,
    tokens=trainer.state.global_step * batch * options.context,
    batch_size=batch,
    params=model.num_parameters() - round(routed * (1 - 2 / options.experts)),
    total_params=model.num_parameters(),
    embedding_params=sum(table.numel() for table in tables),
    input_embedding_params=model.get_input_embeddings().weight.numel(),
)
