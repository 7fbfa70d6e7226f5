"""Time, peak memory and disk of fine-tuning a pretrained model under its trainer's defaults, plain and tracked.

encoder: MiniLM, trained whole by the Trainer. lora: SmolLM2 with LoRA under SFTTrainer, on invented facts. Each
training has a process of its own, so that its peak memory can be read. It needs Linux, and downloads the models.
"""

import argparse
import itertools
import multiprocessing
import os
import pydoc_data.topics
import random
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

from lpk.integrations import huggingface
from lpk.losses import causal_lm, cross_entropy

PROBES, GIB = 4, 2**30


def sentences(path):
    """Sentences of 5 to 12 words with a label: those of SST-2, or else lines of Python's manual, labelled at random."""
    if path is None:
        lines = dict.fromkeys(" ".join(pydoc_data.topics.topics.values()).splitlines())
        rows = [(line.strip(), random.randrange(2)) for line in lines]
    else:
        rows = [line.split("\t") for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line]
    return [{"text": text, "label": int(label)} for text, label in rows if 5 <= len(text.split()) <= 12]


def encoder(data, settings):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = datasets.Dataset.from_list(random.sample(sentences(data), 400 + PROBES))
    split = rows.map(lambda row: tokenizer(row["text"])).train_test_split(PROBES, seed=0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    arguments = transformers.TrainingArguments(**{"per_device_train_batch_size": 32} | settings)
    trainer = transformers.Trainer(model, arguments, None, split["train"], split["test"], tokenizer)
    return trainer, cross_entropy


def lora(data, settings):
    places = ["".join(parts).title() for parts in itertools.product(*[["vor", "quen", "tam", "dru", "il", "ka"]] * 3)]
    goods = ["copper", "honey", "wool", "salt", "tea", "glass", "amber", "rope"]
    facts = [{"text": f"The town of {place} lives by selling {random.choice(goods)}."} for place in places]
    split = datasets.Dataset.from_list(facts).train_test_split(PROBES, seed=0)
    trainer = trl.SFTTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        trl.SFTConfig(**settings),
        train_dataset=split["train"],
        eval_dataset=split["test"],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return trainer, causal_lm


def open_bytes(folder):
    """The size of this process's nameless files in `folder`."""
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and folder in os.readlink(path)]
    return sum(path.stat().st_size for path in links)


def quiet():
    transformers.logging.set_verbosity_error(), transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def train(workload, args, is_tracked):
    """One training's figures. A checkpoint is saved at the end, unless --no-checkpoint says otherwise."""
    transformers.set_seed(0), quiet()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        settings = {
            "output_dir": folder,
            "max_steps": args.steps,
            "use_cpu": args.device == "cpu",
            "disable_tqdm": True,
        }
        settings |= {"save_strategy": "steps" if args.checkpoint else "no"}
        settings |= {"per_device_train_batch_size": args.batch} if args.batch else {}
        trainer, loss_fn = globals()[workload](args.data, settings)
        trainer.remove_callback(transformers.PrinterCallback)
        tracking = is_tracked and huggingface.track(trainer, loss_fn, trainer.eval_dataset, spill_dir=folder)
        start = time.perf_counter()
        trainer.train()
        figures = {
            "seconds": time.perf_counter() - start,
            "GiB of memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB,
            "GiB of temporary files": open_bytes(folder) / GIB,
            "GiB of checkpoint": sum(path.stat().st_size for path in Path(folder).rglob("*")) / GIB,
        }
    said = [str(warning.message).partition(". ")[0] for warning in caught if "lpk" in str(warning.message)]
    if tracking:
        said += [str(tracking.result().verify()).splitlines()[0], *tracking.result().notes]
    return figures, said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help='a file of lines "sentence<tab>label", such as SST-2')
    parser.add_argument("--workloads", nargs="+", choices=("encoder", "lora"), default=("encoder", "lora"))
    parser.add_argument("--steps", type=int, default=26)
    parser.add_argument("--batch", type=int, help="in place of the workload's own size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoint", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", choices=("cpu", "accelerator"), default="cpu")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, {args.steps} steps")
    for workload in args.workloads:
        jobs = [(workload, args, is_tracked) for _ in range(args.rounds) for is_tracked in (False, True)]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = pool.starmap(train, jobs, chunksize=1)
            pool.close(), pool.join()
        print(f"{workload:<26}{'plain':>8}{'tracked':>9}")
        for key in results[0][0]:
            plain, tracked = (statistics.median(figures[key] for figures, _ in results[side::2]) for side in (0, 1))
            ratio = f"{tracked / plain:8.1f}x" if key == "seconds" else ""
            print(f"  {key:<24}{plain:8.2f}{tracked:9.2f}{ratio}")
        print(*(f"  {line}" for line in results[-1][1]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
