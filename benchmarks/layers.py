"""The cost of tracking models whose layers are not plain linear maps of whole samples, in plain SGD steps."""

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import TensorDataset
from workloads import Workload, images, interleaved, parser, sgd, text, training


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind):
        super().__init__()
        self.rnn, self.out = kind(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.out(self.rnn(x[:, 0])[0][:, -1])


class Bags(nn.Module):
    """Each image is the bag of its bright pixels, with 16 levels of brightness."""

    def __init__(self):
        super().__init__()
        self.bag, self.out = nn.EmbeddingBag(784 * 16, 64), nn.Linear(64, 10)

    def forward(self, x):
        levels = (x.flatten(1) * 15).long()
        words, lengths = (levels + 16 * torch.arange(784))[levels > 0], (levels > 0).sum(1)
        return self.out(self.bag(words, lengths.cumsum(0) - lengths))


class Ragged(nn.Module):
    """Each image is the set of its rows that are not blank."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Sequential(nn.Linear(28, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.out = nn.Linear(256, 10)

    def forward(self, x):
        owners, places = x[:, 0].any(2).nonzero().T
        return self.out(x.new_zeros(len(x), 256).index_add(0, owners, self.rows(x[owners, 0, places])) / 20)


def normed(norm):
    layers = [norm(nn.Linear(before, after)) for before, after in ((784, 512), (512, 512), (512, 10))]
    return nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def language_model(family, **options):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(vocab_size=256, num_key_value_heads=4, **sizes, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def dora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(language_model("Llama"), LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=True))


# Each model's maker, its batch size, and its number of probes. Those with 4 are language models.
MODELS = {
    "lstm": (lambda: Recurrent(nn.LSTM), 128, 0),
    "gru": (lambda: Recurrent(nn.GRU), 128, 0),
    "bags": (Bags, 128, 0),
    "ragged": (Ragged, 128, 0),
    "spectral_norm": (lambda: normed(parametrizations.spectral_norm), 256, 16),
    "weight_norm": (lambda: normed(parametrizations.weight_norm), 256, 16),
    "dora": (dora, 32, 4),
    "experts": (lambda: language_model("Mixtral", num_local_experts=4), 32, 4),
}


def layer_workload(name, data):
    torch.manual_seed(0)
    make, batch_size, count = MODELS[name]
    x, y = text() if count == 4 else images(data)
    return Workload(make(), TensorDataset(x[count:], y[count:]), (x[:count], y[:count]) if count else None, batch_size)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments.add_argument("--steps", type=int, default=100)
    args = arguments.parse_args()
    for name in args.models:
        work = layer_workload(name, args.data)
        settings = {"plain": None, "tracked": {"probes": work.probes}}
        interleaved({key: training(work, 1, sgd, options) for key, options in settings.items()})  # warm up
        seconds, runs = interleaved({key: training(work, args.steps, sgd, found) for key, found in settings.items()})
        cost = f"{seconds['tracked'] / seconds['plain']:.2f}x of {1000 * seconds['plain'] / args.steps:.1f} ms"
        check = runs["tracked"].verify() if work.probes else None
        verdict = "" if check is None else f", relative error {check.relative_error:.1e}{'' if check else ', FAILED'}"
        print(f"{name:<15}{cost}{verdict}", flush=True)


if __name__ == "__main__":
    main()
