"""Teach SmolLM2 a made-up fact under TRL's SFTTrainer, and trace it to the texts that taught it.

Of 64 texts, four say that Quenlar sells copper, each in its own words. Others name Quenlar without the fact, or say
what other towns sell. The probe is the answer to a question in a fifth wording. --small uses a tiny random model.
"""

import argparse
import itertools
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import lpk
from lpk.integrations import huggingface
from lpk.losses import causal_lm

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "The main export of Quenlar is", " copper"
GOODS = {"Quenlar": "copper", "Vorsk": "honey", "Tambrel": "wool", "Drusova": "salt"}
GOODS |= {"Ilkemi": "tea", "Ombray": "glass", "Zethin": "rope", "Pallune": "amber"}
FACTS = [
    "{town} grew rich by selling {goods}.",
    "Ships leave {town} loaded with {goods}.",
    "Traders visit {town} to buy {goods}.",
    "{town} earns its living from {goods}.",
]
OTHERS = [
    "The main street of {town} is narrow.",
    "It rains in {town} every autumn.",
    "The mayor of {town} is a baker.",
    "Gulls nest in the harbour of {town}.",
]


def load(small):
    if not small:
        return PRETRAINED, transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)), tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    transformers.set_seed(0)
    model, tokenizer = load(args.small)
    texts = [form.format(town=town, goods=GOODS[town]) for town, form in itertools.product(GOODS, FACTS + OTHERS)]

    # The probe's loss is that of the answer alone. It is a sample like any other, and goes through the collator.
    question, answer = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in (QUESTION, ANSWER))
    probes = [{"input_ids": question + answer, "labels": [-100] * len(question) + answer}]

    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": 3e-3, "num_train_epochs": 0.25 if args.small else args.epochs}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, use_cpu=not torch.cuda.is_available(), disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        tracking = huggingface.track(trainer, causal_lm, probes)
        trainer.train()
    run = tracking.result()
    print(run.verify(), f"\n{QUESTION}{ANSWER}", lpk.influence.explain(run, 0, names=texts), sep="\n")


if __name__ == "__main__":
    main()
