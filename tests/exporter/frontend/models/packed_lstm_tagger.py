"""A two-way LSTM reads a batch packed by unsorted lengths, and its output is padded back to full length."""

import torch
from torch import nn

torch.manual_seed(0)


class PackedLstmTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.tag = nn.Linear(8, 5)

    def forward(self, words, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(
            self.lstm(packed)[0], batch_first=True, total_length=words.size(1)
        )
        return self.tag(states)


model = PackedLstmTagger().eval()
example_inputs = (torch.randn(3, 6, 3), torch.tensor([4, 6, 2]))
other_inputs = [
    (torch.randn(3, 6, 3), torch.tensor([1, 3, 5])),
    (torch.randn(3, 6, 3), torch.tensor([6, 6, 6])),
]
