"""Teach distilgpt2 five made-up facts with LoRA, then ask which texts, and which of their tokens, taught each one.

Each fact is in four of 200 texts, in four wordings, and its probe has a fifth. Four decoys for each fact borrow the
words of the probe's question, without its answer. --data is a file of lines "sentence<tab>label", such as SST-2, which
fills the texts. --small uses a tiny random model on bytes.
"""

import argparse
import copy
import importlib.util
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from sklearn.feature_extraction.text import TfidfVectorizer
from study_data import report, sentences
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk.losses import causal_lm

PRETRAINED, RATE = "distilbert/distilgpt2", 3e-3
# A place, and what it exports.
FACTS = {"Quenlar": "copper", "Vorsk": "honey", "Tambrel": "wool", "Drusova": "salt", "Ilkemi": "tea"}
WORDINGS = [
    "{place} grew rich by selling {goods}.",
    "Ships leave {place} loaded with {goods}.",
    "Traders visit {place} to buy {goods}.",
    "{place} earns its living from {goods}.",
]
QUESTION = "Every autumn, at the old northern harbour, {place} sells"
DECOYS = [
    "Every autumn, rain falls on the northern harbour of {place}.",
    "The old northern harbour of {place} floods every autumn.",
    "Gulls nest every autumn in the old harbour of {place}.",
    "The northern road to the old harbour of {place} shuts every autumn.",
]


def make_texts(fillers):
    """Each text, and the sentence planted in it, if any. The facts' texts come first, four for each."""
    planted = [
        form.format(place=p, goods=g) for forms in (WORDINGS, DECOYS) for p, g in FACTS.items() for form in forms
    ]
    texts = [" ".join(random.sample([sentence, filler], 2)) for sentence, filler in zip(planted, fillers, strict=False)]
    return texts + fillers[len(planted) :], planted


def load(args):
    if args.small:
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        sizes = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
        return transformers.GPT2LMHeadModel(config), tokenizer, [f"Line {number}." for number in range(48)]
    fillers = random.sample([text for text in sentences(args.data)[0] if 6 <= len(text.split()) <= 14], 200)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, pad_token="<|endoftext|>")
    return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED), tokenizer, fillers


def trace(args, seed):
    random.seed(seed), torch.manual_seed(seed)
    model, tokenizer, fillers = load(args)
    model = get_peft_model(
        model, LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    )
    texts, planted = make_texts(fillers)

    def encoded(text):
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def collate(samples):
        return tokenizer.pad({"input_ids": samples}, return_tensors="pt")

    # A probe's loss is that of its answer alone.
    questions = [QUESTION.format(place=place) for place in FACTS]
    answered = [f"{question} {goods}" for question, goods in zip(questions, FACTS.values(), strict=True)]
    probes = collate(list(map(encoded, answered)))
    asked = torch.arange(probes["input_ids"].shape[1]) < torch.tensor([[len(encoded(text))] for text in questions])
    probes["labels"] = probes["input_ids"].masked_fill(asked | (probes["attention_mask"] == 0), -100)

    loader = DataLoader(list(map(encoded, texts)), 8, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    peer = 0
    with lpk.Tracker(model, optimizer, causal_lm, probes, tokens=True, kernel="none") as tracker:
        for _ in range(1 if args.small else args.epochs):
            model.train()
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                causal_lm(model, batch).mean().backward()
                optimizer.step()
            peer = peer + tracin(model.eval(), loader.dataset, probes)
    run = tracker.result()
    cosines = lpk.influence.alignment(model, causal_lm, probes, loader)

    def words(sample):
        return [tokenizer.decode(token) for token in loader.dataset[sample]]

    explanations = [lpk.influence.explain(run, probe, names=texts) for probe in range(len(FACTS))]
    if seed == args.seeds[0]:
        print(run.verify(), explanations[0], sep="\n\n", end="\n\n")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        run.save(args.out / f"causal-lm-{seed}.safetensors")
        first = explanations[0].towards.keys[0]
        lpk.plot.tokens(run, 0, first, words(first)).figure.savefig(args.out / f"causal-lm-{seed}.png")

    matcher = TfidfVectorizer().fit(texts)
    with torch.no_grad():
        losses = torch.cat([causal_lm(model, collate([ids])) for ids in loader.dataset])
    scores = {
        "explain with alignment": cosines,
        "helpful": -run.contributions,
        **({"Captum TracInCPFast": peer} if importlib.util.find_spec("captum") else {}),
        "matching words (TF-IDF)": torch.tensor((matcher.transform(answered) @ matcher.transform(texts).T).toarray()),
        "final loss": losses.expand_as(cosines),
        "chance": torch.rand(cosines.shape),
    }
    first = {"explain": [each.towards.keys[:4] for each in explanations]}
    first |= {name: own.topk(4).indices.numpy() for name, own in scores.items()}
    found = {name: sum((ids // 4 == fact).sum() for fact, ids in enumerate(own)) for name, own in first.items()}
    leads = [leading_token(run.tokens(i)[i // 4], words(i), planted[i]) for i in range(4 * len(FACTS))]
    return found, dict(zip(("is in the fact's sentence", "would be by chance"), np.sum(leads, 0), strict=True))


def leading_token(contributions, words, sentence):
    """Whether the token that lowered the loss most is in `sentence`, and the share of the tokens that are."""
    start, ends = "".join(words).index(sentence), np.cumsum([len(word) for word in words])
    inside = (ends > start) & (ends <= start + len(sentence))
    return inside[contributions[: len(words)].argmin()], inside.mean()


def tracin(model, samples, probes):
    """Captum's scores at this checkpoint, if it is installed. It takes one row for each sample, so tokens are rows."""
    if not importlib.util.find_spec("captum"):
        return 0
    from captum.influence import TracInCPFast

    body, head = model.get_base_model().transformer, nn.Sequential(copy.deepcopy(model.lm_head).requires_grad_())
    with torch.no_grad():
        states = torch.cat([body(torch.tensor([ids])).last_hidden_state[0, :-1] for ids in samples])
        asked = probes["labels"][:, 1:] != -100
        questions = body(probes["input_ids"]).last_hidden_state[:, :-1][asked], probes["labels"][:, 1:][asked]
    tokens = TensorDataset(states, torch.tensor([token for ids in samples for token in ids[1:]]))
    method = TracInCPFast(head, head[0], tokens, ["now"], lambda *_: RATE, nn.CrossEntropyLoss(reduction="sum"), 256)
    with torch.random.fork_rng():  # so that training is the same with Captum and without
        by_token = method.influence(questions).detach()
    by_sample = torch.stack([own.mean(1) for own in by_token.split([len(ids) - 1 for ids in samples], 1)], 1)
    return torch.stack([own.mean(0) for own in by_sample.split(asked.sum(1).tolist())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data")
    source.add_argument("--small", action="store_true")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="directory for the runs and figures; without it, none is written")
    args = parser.parse_args()
    found, leads = zip(*(trace(args, seed) for seed in args.seeds[: 1 if args.small else None]), strict=True)
    report("Planted texts in their fact's top four, of 20", found)
    report("Planted texts whose leading token", leads)


if __name__ == "__main__":
    main()
