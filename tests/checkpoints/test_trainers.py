"""The checkpoints that trainers really write give the same index as the states that they were written from."""

import copy
import shutil

import lightning
import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, TensorDataset

import lpk
from tests.index.problems import Problem, moved_states
from tests.models import bert, cross_entropy, floats, gpt2, mlp, next_token_loss, padded_text, text_class_loss

pytestmark = pytest.mark.filterwarnings("error:.*(lacks|Left out|same weights)")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.states = mlp(), []
        self.criterion = torch.nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self.criterion(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.states.append(copy.deepcopy(self.net.state_dict()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fitted(folder, *more):
    saving = callbacks.ModelCheckpoint(folder / "checkpoints", save_top_k=-1, save_last=True)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    module, (x, y) = Module(), floats(4)(10)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[saving, *more], **quiet)
    trainer.fit(module, DataLoader(TensorDataset(x.float(), y), 2))
    return Problem(mlp(), cross_entropy, (x.float(), y), (x[:3].float(), y[:3]), module.states)


def test_lightning(tmp_path):
    expected = (problem := fitted(tmp_path)).values()
    for model in (mlp(), Module()):
        assert torch.equal(problem.values(model=model, checkpoints=tmp_path), expected)
    fitted(tmp_path)
    with pytest.raises(lpk.LPKError, match="other weights for step 5, as two runs do"):
        problem.index(checkpoints=tmp_path)


def test_lightnings_average_beside_the_trained_weights_is_ambiguous(tmp_path):
    with pytest.raises(lpk.LPKError, match="state_dict.net.0.weight and current_model_state.net.0.weight differ"):
        fitted(tmp_path, callbacks.WeightAveraging()).index(checkpoints=tmp_path)


def trained(model, data, folder):
    """The states at a Trainer's checkpoints, which are at steps 2 and 4. It also saves its final model."""
    states = []

    class Keep(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            states.append(copy.deepcopy(model.state_dict()))

    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "use_cpu": True, "disable_tqdm": True}
    rows = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), None, rows)
    trainer.add_callback(Keep), trainer.train(), trainer.save_model()
    shutil.move(folder / "checkpoint-4", folder / "checkpoint-10")
    return states


def test_the_trainer_with_a_tied_head(tmp_path):
    data = padded_text(6)
    states = trained(gpt2(), data | {"labels": data["input_ids"]}, tmp_path)
    problem = Problem(gpt2(), next_token_loss, data, data, states)
    assert torch.equal(problem.values(checkpoints=tmp_path), problem.values())


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_the_trainer_with_an_adapter_and_a_saved_head(options, tmp_path):
    import peft

    data, base, config = padded_text(6), bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, **options)
    states = trained(model := peft.get_peft_model(copy.deepcopy(base), config), data, tmp_path)
    problem = Problem(model, text_class_loss, data, data, states)
    assert torch.equal(problem.values(checkpoints=tmp_path), expected := problem.values())
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "checkpoint-2", "mine")
    found = problem.values(model=reloaded, checkpoints=tmp_path, parameters=["*lora_*", "*modules_to_save*"])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    with pytest.raises(lpk.LPKError, match="lacks .* keys are .*lora_A.*with any adapter"):
        problem.index(model=base, checkpoints=tmp_path)
    config.lora_alpha = 32
    with pytest.raises(lpk.LPKError, match="lora_alpha=8, and the model's adapter has 32"):
        problem.index(model=peft.get_peft_model(base, config), checkpoints=tmp_path)


@pytest.mark.parametrize("kind", ["beside the default one", "alone", "a prompt"])
def test_the_adapter_that_is_read_is_the_one_that_is_indexed(kind, tmp_path):
    import peft

    lora, prompt = peft.LoraConfig(r=2), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    name, data = "task" if kind == "alone" else "default", padded_text(4)
    model = peft.get_peft_model(bert(), prompt if kind == "a prompt" else lora, name)
    if kind == "beside the default one":
        model.add_adapter("task", lora), model.set_adapter("task")
    problem = Problem(model, text_class_loss, data, data, moved_states(model))
    for number in (0, 1):
        problem.at(number).save_pretrained(tmp_path / f"checkpoint-{number}")
    assert torch.equal(problem.values(checkpoints=tmp_path), problem.values())
    assert torch.equal(*(problem.values(checkpoints=own) for own in (tmp_path / "checkpoint-1", problem.states[1])))


def test_mixtral_in_shards_with_a_key_for_each_expert(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=3, **sizes)
    model, data = transformers.MixtralForCausalLM(config), padded_text(4)
    problem = Problem(model, next_token_loss, data, data, moved_states(model))
    for number in (0, 1):
        problem.at(number).save_pretrained(tmp_path / f"checkpoint-{number}", max_shard_size=1000)
    assert "experts.2.w1.weight" in (tmp_path / "checkpoint-1" / "model.safetensors.index.json").read_text()
    for parameters in (None, "lm_head.*"):
        assert torch.equal(*(problem.values(parameters=parameters, **own) for own in ({"checkpoints": tmp_path}, {})))
    problem.model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**config.to_dict() | {"num_hidden_layers": 2})
    )
    with pytest.raises(lpk.LPKError, match="lacks .* model.layers.1"):
        problem.index(checkpoints=tmp_path)
