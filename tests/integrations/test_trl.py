"""TRL's trainers under their defaults: bf16, gradient checkpointing, no warm-up, and a head fused with the loss."""

import copy

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import lpk
from lpk.integrations import huggingface
from lpk.losses import causal_lm
from tests import reference
from tests.test_manual import ROOT, code_in

pytestmark = pytest.mark.filterwarnings("error:The loop trains", "ignore:With nothing removed")
SAMPLES = 16


def llama(**more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **more))


def texts():
    """Text i begins with the token i + 2."""
    generator = torch.Generator().manual_seed(0)
    return [[i + 2, *torch.randint(2, 64, (3 + i % 4,), generator=generator).tolist()] for i in range(SAMPLES + 3)]


def trainer_for(kind, model, rows, folder, lora, *others, **settings):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 2e-3} | settings
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model,
        *others,
        args=getattr(trl, f"{kind}Config")(str(folder), **quiet, **settings),
        train_dataset=datasets.Dataset.from_list(rows[:SAMPLES]),
        eval_dataset=datasets.Dataset.from_list(rows[SAMPLES:]),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1"),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
    )


def sft(model, folder, lora=False, **settings):
    return trainer_for("SFT", model, [{"input_ids": ids, "source": "web"} for ids in texts()], folder, lora, **settings)


def tracked(trainer, loss_fn=causal_lm, **options):
    tracking = huggingface.track(trainer, loss_fn, trainer.eval_dataset, **options)
    trainer.train()
    return tracking.result()


def own_losses(model, rows):
    return torch.cat([causal_lm(model, torch.tensor([ids])) for ids in rows])


@pytest.mark.parametrize(("lora", "tied", "accumulated"), [(True, False, 2), (False, True, 1), (False, False, 2)])
def test_sft_with_large_logits_verifies_and_is_unchanged(lora, tied, accumulated, tmp_path):
    model = llama(tie_word_embeddings=tied, initializer_range=0.7)
    expected = own_losses(model.eval(), texts()[SAMPLES:]).detach().double()
    plain, trainer = (
        sft(own, tmp_path, lora, gradient_accumulation_steps=accumulated) for own in (copy.deepcopy(model), model)
    )
    plain.train()
    run = tracked(trainer)
    assert torch.equal(*(reference.flat(own.model.parameters()) for own in (plain, trainer)))
    torch.testing.assert_close(run.initial_loss, expected, rtol=0, atol=1e-5)
    assert run.verify().passed and run.verify().audited_steps == 2 and not run.notes and not run.unattributed.any()


def by_autograd(model, steps, rate, without=()):
    """Train by SGD on the mean over each step's tokens. Returns the contributions under the left rule."""
    found = torch.zeros(3, SAMPLES, dtype=torch.float64)
    for ids in steps:
        probes, shares = (
            torch.stack([reference.flat_gradient(model, own_losses(model, [texts()[i]])[0]) for i in rows])
            for rows in (range(SAMPLES, SAMPLES + 3), ids)
        )
        tokens = torch.tensor([len(texts()[i]) - 1 for i in ids])
        shares *= (tokens / tokens.sum() * torch.tensor([i not in without for i in ids]))[:, None]
        found[:, ids] -= rate * probes @ shares.T
        moved = reference.flat(model.parameters()) - rate * shares.sum(0)
        torch.nn.utils.vector_to_parameters(moved, model.parameters())
    return found


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 3e-2)])
def test_each_entry_and_a_retraining_of_sft_are_those_of_autograd(bf16, tolerance, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer, seen = (
        sft(llama(tie_word_embeddings=True), tmp_path, bf16=bf16, gradient_accumulation_steps=2, **settings),
        [],
    )
    step = trainer.training_step
    trainer.training_step = lambda model, batch, *rest: (
        seen.extend(batch["input_ids"][:, 0] - 2) or step(model, batch, *rest)
    )
    run = tracked(trainer, quadrature="left", record=tmp_path / "recording", record_as="batches")
    steps, fresh = torch.stack(seen).view(2, -1).tolist(), llama(tie_word_embeddings=True)
    assert reference.worst_entry(run.contributions, by_autograd(copy.deepcopy(fresh), steps, 0.1)) < tolerance
    start, again = (
        reference.flat(fresh.parameters()),
        lpk.removal.retrain(tmp_path / "recording", fresh, causal_lm, without=[1, 5, 6]),
    )
    by_autograd(fresh, steps, 0.1, without=[1, 5, 6])
    assert reference.relative_error(*(reference.flat(own.parameters()) - start for own in (again, fresh))) < tolerance


def test_probes_of_a_base_in_half_precision_run_in_full(tmp_path):
    model = llama(initializer_range=0.3).bfloat16()
    needed = 4 * model.num_parameters()
    expected = own_losses(copy.deepcopy(model).float().eval(), texts()[SAMPLES:]).detach().double()
    run = tracked(trainer := sft(model, tmp_path, lora=True), record=tmp_path / "recording")
    torch.testing.assert_close(run.initial_loss, expected, rtol=0, atol=1e-5)
    assert run.verify().passed and not run.notes and model.lm_head.weight.dtype == torch.bfloat16
    replayed = lpk.replay(
        tmp_path / "recording", trainer.model, causal_lm, trainer.data_collator(list(trainer.eval_dataset))
    )
    torch.testing.assert_close(replayed.contributions, run.contributions)
    with pytest.warns(UserWarning, match=f"memory_budget of at least {needed} "):
        run = tracked(sft(llama(initializer_range=0.3).bfloat16(), tmp_path, lora=True), memory_budget=needed - 1)
    assert not run.verify().passed and "frozen weights in half precision" in run.verify().cause


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_verifies_with_the_recipe_of_the_manual(lora, tmp_path):
    rows = [[" ".join(map(str, ids)) for ids in (own[:2], own[2:], own[:0:-1])] for own in texts()]
    rows = [{"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {other}"} for prompt, chosen, other in rows]
    recipe = {"reference": llama().eval()}
    exec(code_in(ROOT / "docs" / "trainers.md")[0], recipe)
    trainer = trainer_for("DPO", llama(), rows, tmp_path, lora, None if lora else llama())
    run = tracked(trainer, recipe["dpo_loss"], record=tmp_path / "recording", record_as="batches")
    assert run.verify().passed and run.contributions.shape == (3, SAMPLES) and not run.notes
    assert run.final_loss.mean() == pytest.approx(trainer.evaluate()["eval_loss"], abs=2e-4)


def test_a_head_that_is_trained_alone_is_rounded_as_in_the_loop(tmp_path):
    model = llama(initializer_range=0.7).requires_grad_(False)
    model.lm_head.requires_grad_()
    run = tracked(sft(model, tmp_path))
    assert run.verify().passed and not run.notes


def test_padding_free_batches_are_refused_for_a_loss_of_rows(tmp_path):
    with pytest.raises(lpk.LPKError, match="With padding_free"):
        tracked(sft(llama(), tmp_path, padding_free=True, max_length=None))
