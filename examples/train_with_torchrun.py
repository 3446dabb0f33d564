"""Train a LoRA adapter on a packed model in several processes, with stock peft and Trainer. Needs peft.

    torchrun --standalone --nproc-per-node 2 examples/train_with_torchrun.py MODEL.gguf ADAPTER_FOLDER [--text FILE]

Every process maps the file itself, so those on one host share its pages, and only the adapter's gradients travel. Plain
`python` runs it in one process, and gives the same adapter.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import transformers

import packwise

LINES = [f"Locker {number} is opened by the code {number * 37 % 1000}." for number in range(8, 24)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("adapter", type=Path)
parser.add_argument("--text", type=Path, help="a file with one example on each line")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4, help="examples in a step, over all processes")
parser.add_argument("--init-method", default="env://", help="where the processes meet, such as file:///tmp/meeting")
args = parser.parse_args()
lines = list(filter(str.strip, args.text.read_text("utf-8-sig").splitlines())) if args.text else LINES
processes = int(os.environ.get("WORLD_SIZE", "1"))
if args.batch % processes:
    parser.error(f"--batch must be a multiple of the {processes} processes")
if processes > 1:
    torch.distributed.init_process_group("gloo", args.init_method, world_size=processes, rank=int(os.environ["RANK"]))

packwise.enable(weights="float")
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
transformers.set_seed(0)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

settings = transformers.TrainingArguments(
    args.adapter,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch // processes,
    learning_rate=1e-3,
    activation_checkpointing=True,
    ddp_find_unused_parameters=False,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, settings, collator, train_dataset=[tokenizer(line) for line in lines])
trainer.train()
if trainer.is_world_process_zero():
    model.save_pretrained(args.adapter)
    trainer.save_state()
if processes > 1:
    torch.distributed.destroy_process_group()
