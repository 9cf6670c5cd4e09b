"""A stored network is a model folder of the neural family, whose tensors are read into torch."""

import socket
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import ModelConfig
from distlm.errors import DamagedError, UserError
from distlm.model.devices import gpu_fault
from distlm.model.features.ngrams import NGRAMS, PackedNgrams
from distlm.model.parameter import ALL, ALL_BUT_LAST, Parameter
from distlm.parallel.ownership import Ownership
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import Network
from distlm.store.model_folder import NEURAL, StoredModel
from distlm.store.tensors import map_piece, read_rows
from distlm.store.validation import check_shape


class StoredNetwork(StoredModel):
    """This `WeightSource` reads the weights that scoring uses."""

    seed, device, dtype = 0, "cpu", torch.float32

    def __init__(self, folder: Folder, manifest: dict[str, Any] | None = None) -> None:
        super().__init__(folder, manifest)
        if self.family != NEURAL:
            raise UserError(f"{folder} is of the {self.family} family; give a network from `distlm train`")
        check_shape(self.manifest, Network, folder / MANIFEST)
        check_shape(self.manifest["model"], ModelConfig, folder / MANIFEST, "model")
        self.config = ModelConfig(**self.manifest["model"])
        self.softmax: str = self.manifest["softmax"]

    def on(self, device: str) -> Self:
        """Have the weights read to a device."""
        if device == "cuda" and (fault := gpu_fault()):
            raise UserError(f"device=cuda is set, but {socket.gethostname()} {fault}")
        self.device = device
        return self

    def read_into(self, name: str, rows: range, out: Tensor) -> Tensor:
        for place, values in read_rows(self.folder, self.manifest["pieces"], name, rows):
            if values.shape != out[place].shape:
                raise self._misshapen(name)
            out[place] = torch.from_numpy(values)
        return out

    def read(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.read_into(name, range(shape[0]), torch.empty(shape, dtype=dtype))

    def packed_ngrams(self) -> PackedNgrams:
        own = [each for each in self.manifest["pieces"] if each["tensor"] == NGRAMS]
        own.sort(key=itemgetter("start"))
        pieces, rows = [map_piece(self.folder, each) for each in own], range(self.config.ngram_rows)
        dealt = [((len(rows[at :: len(own)]), self.config.hidden), np.int8) for at in range(len(own))]
        if not pieces or [(each.shape, each.dtype) for each in pieces] != dealt:  # A kernel checks nothing.
            raise self._misshapen(NGRAMS)
        flat = [each.ravel() for each in pieces]
        return PackedNgrams(flat, self.config.hidden, self.vocab_size, self.device)

    def _misshapen(self, name: str) -> DamagedError:
        return DamagedError(f"{self.folder} is damaged: {name} is not of the shape that its manifest says")

    def table(
        self, name: str, ownership: Ownership, width: int, biases: np.ndarray | None = None
    ) -> Parameter:
        shape = len(ownership.rows), width + (biases is not None)
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        decayed = ALL if biases is None else ALL_BUT_LAST
        return Parameter(name, self.read_into(name, ownership.rows, values), ownership, decayed)

    def adopt(self, name: str, weight: torch.nn.Parameter) -> Parameter:
        whole = Ownership.whole(len(weight))
        return Parameter(name, self.read_into(name, whole.rows, weight.requires_grad_(False)), whole, ALL)
