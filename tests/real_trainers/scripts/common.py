"""What the training scripts here share: bytes of Python's standard library, and a small transformer."""

import json
import os
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 256


def windows(length):
    """Training windows of text, and held-out ones."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].long()
    return rows[512:], rows[:512]


class Transformer(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.embedding, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)

    def forward(self, rows):
        """The loss on rows of one token more than the context."""
        hidden = self.block(self.embedding(rows[:, :-1]) + self.position.weight, self.mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def crash_once(out):
    """As a lost node does, the first time that a run gets here."""
    if not (mark := Path(out, ".crashed")).exists():
        mark.touch()
        os._exit(1)


def keep_truth(out, **values):
    """What the trainer's own objects say, in a folder apart from its logs."""
    if folder := os.environ.get("TRUTH"):
        Path(folder, f"{Path(out).name}.json").write_text(json.dumps(values))
