"""Compare a model of your own with ours: `python examples/own_model.py`, a few minutes on two cores."""

from torch import nn

from isoflop.core import find_valleys
from isoflop.trainer import Study, run_study


class Recurrent(nn.Module):
    """Maps tokens (batch, context) to logits (batch, context, vocabulary)."""

    def __init__(self, width, layers, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def lstm(architecture):
    """From a size to a module and its training FLOPs per token: 6 for each weight that multiplies."""
    width, layers, vocab_size = architecture.size.d_model, architecture.size.n_layer, architecture.vocab_size
    return Recurrent(width, layers, vocab_size), 6 * (8 * layers * width**2 + vocab_size * width)


for name, model in {"transformer": None, "lstm": lstm}.items():
    study = Study(data="stdlib", budgets=[1e11, 3e11], model=model)
    runs = run_study(study, f"studies/{name}").frame
    for valley in find_valleys(runs.flops, runs.params, runs.loss):
        edge = "" if valley.bracketed else " (at the edge of the sizes tried)"
        print(f"{name} at {valley.flops:.0e}: loss {valley.loss:.3f}, {valley.params:,.0f} parameters{edge}")
