"""Fine-tune DistilBERT with LoRA under the Hugging Face Trainer (AdamW, clipping), and account for it.

--data is a file of lines "sentence<tab>label", such as SST-2. --small uses a tiny random model and made-up tokens.
It needs peft beside the huggingface extra.
"""

import argparse
import csv
import resource
import tempfile
import time

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model

from lpk.integrations import huggingface

PRETRAINED = "distilbert/distilbert-base-uncased"
PROBES = 8


def loss_fn(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], reduction="none")


def pretrained(path, count):
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row]
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    chosen = [rows[index] for index in torch.randperm(len(rows))[: count + PROBES]]
    samples = [{**tokenizer(text, truncation=True), "labels": int(label)} for text, label in chosen]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(PRETRAINED)
    return model, samples, transformers.DataCollatorWithPadding(tokenizer)


def tiny():
    config = transformers.DistilBertConfig(vocab_size=20, dim=16, hidden_dim=32, n_layers=1, n_heads=2)
    tokens = torch.randint(1, 20, (64 + PROBES, 6))
    samples = [{"input_ids": row, "attention_mask": row.sign(), "labels": int(row[0] > 9)} for row in tokens]
    return transformers.DistilBertForSequenceClassification(config), samples, transformers.default_data_collator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data")
    source.add_argument("--small", action="store_true")
    parser.add_argument("--samples", type=int, default=640)
    parser.add_argument("--untracked", action="store_true", help="train without lpk, to compare the cost")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, samples, collator = tiny() if args.small else pretrained(args.data, args.samples)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"]))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 16, "learning_rate": 1e-3, "num_train_epochs": 1}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **settings)
        trainer = transformers.Trainer(model, arguments, collator, samples[PROBES:])
        tracking = None if args.untracked else huggingface.track(trainer, loss_fn, collator(samples[:PROBES]))
        start = time.perf_counter()
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.perf_counter() - start:.1f} s, peak memory {peak:.2f} GiB")
    if tracking is not None:
        print(tracking.result(), tracking.result().verify(), sep="\n")


if __name__ == "__main__":
    main()
