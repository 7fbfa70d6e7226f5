"""Small float64 models of every kind that must be exact, each with a loss and a maker of batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def cross_entropy(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")


def floats(*shape):
    return lambda n: (torch.randn(n, *shape, dtype=torch.float64), torch.randint(3, (n,)))


def tokens(length):
    return lambda n: (torch.randint(11, (n, length)), torch.randint(3, (n,)))


class Net(nn.Module):
    """A module from a function of (self, *inputs) and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, 3))


def head(*layers, width):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(width, 3))


def tied():
    model = Net(lambda m, x: m.out(m.embed(x).tanh()).mean(1)[:, :3], embed=nn.Embedding(11, 30), out=nn.Linear(30, 11))
    model.out.weight = model.embed.weight
    return model


def frozen_and_unused():
    model = Net(lambda m, x: (m.ignored(x), m.net(x))[1], net=mlp(), unused=nn.Linear(2, 2), ignored=nn.Linear(4, 2))
    model.net[0].weight.requires_grad_(False)
    return model


def lora():
    def forward(m, x):
        return m.out((m.base(x) + m.up(m.down(x))).tanh())

    down, up = nn.Linear(4, 2, bias=False), nn.Linear(2, 5, bias=False)
    nn.init.zeros_(up.weight)
    return Net(forward, base=nn.Linear(4, 5).requires_grad_(False), down=down, up=up, out=nn.Linear(5, 3))


def vision_transformer_parts():
    def forward(m, x):
        x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions[:, :6]
        x = m.scale * x.tanh() - m.shift
        return (x.mean(1) @ m.matrix.T + x[:, 0] @ m.other) * m.temperature.exp()

    shapes = {"token": (1, 1, 4), "positions": (1, 9, 4), "scale": (4,), "shift": (6, 1), "matrix": (3, 4)}
    shapes |= {"other": (4, 3), "temperature": ()}
    return Net(forward, **{name: torch.randn(shape) / 2 for name, shape in shapes.items()})


def encoder(batch_first):
    def forward(m, x):
        padding = (x[..., 0] > 0.8) & (torch.arange(x.shape[1], device=x.device) > 0)
        hidden = m.encoder(x if batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        return m.out(hidden.mean(1 if batch_first else 0))

    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=batch_first)
    return Net(forward, encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), out=nn.Linear(4, 3))


def cross_attention():
    def forward(m, x):
        memory = x[:, 2:].tanh()
        return m.out(m.attend(x[:, :2], memory, memory)[0].mean(1))

    return Net(forward, attend=nn.MultiheadAttention(16, 2, batch_first=True), out=nn.Linear(16, 3))


def recurrent(kind):
    def forward(m, x):
        output, state = m.rnn(x)
        return m.out(output.mean(1) + (state[1] if kind is nn.LSTM else state)[0])

    return Net(forward, rnn=kind(4, 5, 2, batch_first=True, dropout=0.3), out=nn.Linear(5, 3))


def packed():
    def forward(m, x):
        lengths = 1 + (x > 4).sum(1).clamp(max=4).cpu()
        sequence = nn.utils.rnn.pack_padded_sequence(m.embed(x), lengths, batch_first=True, enforce_sorted=False)
        return m.out(m.rnn(sequence)[1][0])

    return Net(forward, embed=nn.Embedding(11, 4), rnn=nn.GRU(4, 5), out=nn.Linear(5, 3))


def checkpointed(reentrant):
    def forward(m, x):
        return m.out(checkpoint(m.inner, m.first(x), use_reentrant=reentrant))

    inner = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.2), nn.Tanh())
    return Net(forward, first=nn.Linear(4, 5), inner=inner, out=nn.Linear(5, 3))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, (grad * x).sum(0)


def sorts_its_rows():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.out(m.first(x[order]).tanh()[order.argsort()])

    return Net(forward, first=nn.Linear(4, 5), out=nn.Linear(5, 3))


def experts():
    def forward(m, x):
        hidden = x.new_zeros(len(x), 5)
        for expert, chosen in ((m.one, x[:, 0] > 0), (m.two, x[:, 0] <= 0)):
            hidden[chosen] = expert(x[chosen]).tanh()
        return m.out(hidden)

    return Net(forward, one=nn.Linear(4, 5), two=nn.Linear(4, 5), out=nn.Linear(5, 3))


def normed(norm):
    """Wide enough for the shares to stay factored."""
    return head(norm(nn.Linear(40, 30)), width=30)


def bags():
    def forward(m, x):
        lengths = (x > 3).sum(1)
        return m.out(m.bag(x[x > 3], lengths.cumsum(0) - lengths))

    return Net(forward, bag=nn.EmbeddingBag(11, 30), out=nn.Linear(30, 3))


def fused_experts():
    def forward(m, x):
        rows = x.flatten(0, 1)
        hidden = rows.new_zeros(len(rows), 14)
        for number in range(3):
            chosen = rows[:, :3].argmax(1) == number
            hidden[chosen] = F.linear(rows[chosen], m.up[number]).tanh() @ m.down[number]
        return m.out(hidden.view(len(x), -1))

    return Net(forward, up=torch.randn(3, 16, 12) / 3, down=torch.randn(3, 16, 14) / 4, out=nn.Linear(42, 3))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 11, "n_positions": 9}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12}
    return BertForSequenceClassification(BertConfig(**sizes, vocab_size=11, num_labels=3, initializer_range=0.3))


def padded_text(n):
    mask = (torch.arange(6) < torch.randint(3, 7, (n, 1))).long()
    return {"input_ids": torch.randint(1, 11, (n, 6)) * mask, "attention_mask": mask, "labels": torch.randint(3, (n,))}


def next_token_loss(model, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=ids, attention_mask=mask).logits
    losses = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    return (losses * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def text_class_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], reduction="none")


@dataclass(frozen=True)
class Case:
    """`general` lists the prefixes of the parameters that are expected off the fast path."""

    build: Callable
    data: Callable
    general: tuple = ()
    loss_fn: Callable = cross_entropy

    def model(self):
        return self.build().double()


def twice(m, x):
    return m.out(m.inner(m.inner(x).tanh()).tanh())


def time_major(m, x):
    return m.out(m.inner(x.transpose(0, 1).reshape(-1, 4)).tanh().view(5, len(x), 6).mean(0))


# To test a new layer rule, add a model that uses it. Each is compared with the reference, alone and in training.
CASES = {
    "mlp": Case(mlp, floats(4)),
    "in_place": Case(lambda: head(nn.Linear(4, 6), nn.SiLU(inplace=True), width=30), floats(5, 4)),
    "conv1d": Case(lambda: head(nn.Conv1d(4, 6, 4, padding="same", groups=2), width=42), floats(4, 7)),
    "conv2d": Case(lambda: head(nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect"), width=27), floats(2, 5, 6)),
    "wide_conv": Case(lambda: head(nn.Conv2d(4, 12, 3), width=24), floats(4, 3, 4)),
    "conv3d": Case(lambda: head(nn.Conv3d(1, 2, 2, dilation=2), width=8), floats(1, 3, 4, 4)),
    "transposed": Case(lambda: head(nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), width=64), floats(2, 2, 2)),
    "embedding": Case(lambda: head(nn.Embedding(11, 30, padding_idx=2), width=120), tokens(4)),
    "norms": Case(
        lambda: head(
            nn.LayerNorm((4, 5)), nn.RMSNorm(5), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), width=20
        ),
        floats(4, 5),
    ),
    "batch_norm": Case(lambda: head(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), width=16), floats(2, 5)),
    "dropout": Case(lambda: head(nn.Linear(4, 8), nn.Dropout(0.4), width=8), floats(4)),
    "tied": Case(tied, tokens(3)),
    "twice": Case(lambda: Net(twice, inner=nn.Linear(4, 4), out=nn.Linear(4, 3)), floats(4)),
    "time_major": Case(lambda: Net(time_major, inner=nn.Linear(4, 6), out=nn.Linear(6, 3)), floats(5, 4)),
    "frozen_and_unused": Case(frozen_and_unused, floats(4)),
    "lora": Case(lora, floats(4)),
    "bare_parameters": Case(vision_transformer_parts, floats(5, 4), general=("temperature",)),
    "encoder": Case(lambda: encoder(True), floats(5, 4)),
    "sequence_first": Case(lambda: encoder(False), floats(5, 4)),
    "cross_attention": Case(cross_attention, floats(4, 16)),
    "lstm": Case(lambda: recurrent(nn.LSTM), floats(3, 4)),
    "gru": Case(lambda: recurrent(nn.GRU), floats(3, 4)),
    "packed": Case(packed, tokens(5)),
    "checkpoint": Case(lambda: checkpointed(False), floats(4)),
    "reentrant_checkpoint": Case(lambda: checkpointed(True), floats(4)),
    "weight_norm": Case(lambda: normed(nn.utils.parametrizations.weight_norm), floats(40)),
    "spectral_norm": Case(lambda: normed(nn.utils.parametrizations.spectral_norm), floats(40)),
    "bags": Case(bags, tokens(6)),
    "fused_experts": Case(fused_experts, floats(3, 12)),
    "prelu": Case(lambda: mlp(nn.PReLU), floats(4), general=("1.",)),
    "einsum": Case(
        lambda: Net(lambda m, x: torch.einsum("bi,ijk,bj->bk", x, m.w, x), w=torch.randn(4, 4, 3) / 4),
        floats(4),
        general=("w",),
    ),
    "custom_function": Case(
        lambda: Net(lambda m, x: m.net(Scale.apply(x, m.scale)), net=mlp(), scale=torch.randn(4)),
        floats(4),
        general=("scale",),
    ),
    "sorts_its_rows": Case(sorts_its_rows, floats(4)),
    "experts": Case(experts, floats(4)),
    "gpt2": Case(gpt2, padded_text, loss_fn=next_token_loss),
    "bert": Case(bert, padded_text, loss_fn=text_class_loss),
}
