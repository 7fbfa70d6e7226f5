"""Trace invented facts to the texts that taught them: from TRL's checkpoints, and by tracking the same run.

SmolLM2 is trained with LoRA under SFTTrainer. Each of 20 towns has four texts that say what it sells, and four that
name it without that. A probe is the answer to a question in a fifth wording. It downloads the model.
"""

import argparse
import itertools
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl
from trainers import quiet

import lpk
from lpk.integrations import huggingface
from lpk.losses import causal_lm

GOODS = (
    "copper honey wool salt tea glass rope amber silk cheese timber wine coal paper rice marble leather soap ink corn"
)
TOWNS = [
    "".join(parts).title()
    for parts in itertools.product(("vor", "quen", "tam", "dru", "il"), ("lar", "sk", "bray", "eth"))
]
TEXTS = (
    "{town} grew rich by selling {goods}.",
    "Ships leave {town} loaded with {goods}.",
    "Traders visit {town} to buy {goods}.",
    "{town} earns its living from {goods}.",
    "The main street of {town} is narrow.",
    "It rains in {town} every autumn.",
    "The mayor of {town} is a baker.",
    "Gulls nest in the harbour of {town}.",
)
QUESTION, TEACHING, EPOCHS = "The main export of {town} is", 4, 4


def print_traced(name, first, seconds):
    """`first` has each probe's leading samples, shape (probes, TEACHING)."""
    taught = (first // len(TEXTS) == torch.arange(len(first))[:, None]) & (first % len(TEXTS) < TEACHING)
    shares = f"first text {int(taught[:, 0].sum())} of {len(first)}, first four {taught.float().mean():.2f}"
    print(f"{name:<28}{shares}, {seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracked", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    transformers.set_seed(0), quiet()
    facts = list(zip(TOWNS, GOODS.split(), strict=True))
    texts = [text.format(town=town, goods=goods) for town, goods in facts for text in TEXTS]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": 3e-3, "num_train_epochs": EPOCHS, "save_strategy": "epoch", "disable_tqdm": True}
        trainer = trl.SFTTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            trl.SFTConfig(folder, use_cpu=not torch.cuda.is_available(), bf16=torch.cuda.is_available(), **settings),
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        probes = []
        for town, goods in facts:
            question, answer = trainer.processing_class([QUESTION.format(town=town), f" {goods}"])["input_ids"]
            probes.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
        options = {"exact_checkpoints": False, "kernel": "none", "memory_budget": 2**32}
        tracking = args.tracked and huggingface.track(trainer, causal_lm, probes, **options)
        start = time.perf_counter()
        trainer.train()
        if tracking:
            run = tracking.result()
            first = torch.tensor(
                [lpk.influence.explain(run, row).towards.keys[:TEACHING].tolist() for row in range(20)]
            )
            print(str(run.verify()).splitlines()[0])
            print_traced("explain, tracked", first, time.perf_counter() - start)
        else:
            print(f"Plain training took {time.perf_counter() - start:.0f} s")
        start = time.perf_counter()
        index = lpk.build_index(trainer.model, causal_lm, trainer.get_train_dataloader(), checkpoints=folder)
        built = time.perf_counter() - start
        for by in ("alignment", "removal"):
            start, scores = time.perf_counter(), index.query(probes, by=by)
            print_traced(f"index, by {by}", scores.values.topk(TEACHING).indices, built + time.perf_counter() - start)


if __name__ == "__main__":
    main()
