"""This is the paper's network in plain torch. The trainer must agree with it, and the baselines train it.

x = (C[w(t-1)], ..., C[w(t-n+1)])
a = tanh(d + H x)
y = b + U a + W x
"""

import torch
from torch import Tensor, nn

from distlm.config.schema import ModelConfig
from distlm.model.encoders import Encoder, new_encoder
from distlm.model.ops import Dropout, keep_all


class PlainNetwork(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.features = nn.Embedding(vocab_size + 1, config.features)  # The last row is the start mark's.
        self.hidden = new_encoder(config)
        self.output = nn.Linear(self.hidden.width, vocab_size)  # Its weight is (U, W), and its bias is b.

    def states(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """Map contexts, (examples, order - 1), to states, (examples, width)."""
        if type(self.hidden).read is Encoder.read:
            return self.hidden(self.features(contexts).flatten(1), dropout)
        words, arrays = self.hidden.read(contexts.cpu().numpy(), self.output.out_features)
        ids, *indices = (torch.from_numpy(each).to(contexts.device) for each in (words, *arrays))
        return self.hidden(self.features(ids).flatten(1), dropout, *indices)

    def forward(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """Map contexts, (examples, order - 1), to logits, (examples, V)."""
        return self.output(self.states(contexts, dropout))
