"""The four gradient models in plain PyTorch: the GPU path, and the oracle for the kernels.

They start from the same table and draw the same batches and noise, so the two differ by rounding alone.
"""

import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ruleagent.core.arrays import Floats
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, Erasure, Model
from ruleagent.models.batched import Batch, epoch_batches, initial_table
from ruleagent.models.xsimgcl import TEMPERATURE, contrast_weight, contrasted_rows, draw_noise


class Mf(nn.Module):
    """Matrix factorisation, on one table of users and then items. `forward` gives the output embeddings."""

    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        super().__init__()
        self.data, self.settings = data, settings
        self.table = nn.Parameter(self.on_device(initial_table(data, settings.dimension, key)))

    def on_device(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=self.settings.device)

    def set_edge_weights(self, weights: Floats) -> None:
        """Lets a graph model weight its edges by the pairs' weights. Other models do nothing."""

    def forward(self) -> Tensor:
        return self.table

    def loss(self, batch: Batch) -> Tensor:
        return self.regularised_bpr_loss(self(), batch)

    def regularised_bpr_loss(self, output: Tensor, batch: Batch) -> Tensor:
        rows = self.on_device(np.concatenate(batch.terms[0][:3]))
        loss = batch.penalty / 2 * self.table[rows].square().sum()
        for term in batch.terms:
            user, positive, negative = (output[self.on_device(rows)] for rows in term[:3])
            margins = (user * positive).sum(1) - self.on_device(term.scales) * (user * negative).sum(1)
            loss = loss - (self.on_device(term.weights) * functional.logsigmoid(margins)).sum()
        return loss


class Gmf(Mf):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        super().__init__(data, settings, key)
        self.importance = nn.Parameter(torch.ones(settings.dimension, device=settings.device))

    def forward(self) -> Tensor:
        users = self.data.n_users
        return torch.cat([self.table[:users] * self.importance, self.table[users:]])

    def loss(self, batch: Batch) -> Tensor:
        penalty = batch.penalty / 2 * len(batch.terms[0].users) * self.importance.square().mean()
        return super().loss(batch) + penalty


class LightGcn(Mf):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        super().__init__(data, settings, key)
        self.set_edge_weights(np.ones(len(data)))

    def set_edge_weights(self, weights: Floats) -> None:
        present, nodes = weights > 0, len(self.table)
        users, items = self.data.users[present], self.data.items[present] + self.data.n_users
        edges = self.on_device(np.block([[users, items], [items, users]])).long()
        strengths = self.on_device(np.tile(weights[present], 2)).float()
        degrees = strengths.new_zeros(nodes).index_add(0, edges[0], strengths)
        values = strengths / degrees[edges].prod(0).sqrt()
        with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
            self.graph = torch.sparse_coo_tensor(edges, values, (nodes, nodes)).coalesce()

    def forward(self) -> Tensor:
        first = self.graph @ self.table
        return (self.table + first + self.graph @ first) / 3


class XSimGcl(LightGcn):
    def layers(self, noise_key: int | None) -> list[Tensor]:
        """The outputs of the two propagation layers, with noise if a key is given."""
        layers: list[Tensor] = [self.table]
        for number in range(2):
            layer = self.graph @ layers[-1]
            if noise_key is not None:
                directions, chosen = map(self.on_device, draw_noise(layer.shape, noise_key, number))
                layer = layer + layer.sign() * directions[chosen]
            layers.append(layer)
        return layers[1:]

    def forward(self) -> Tensor:
        first, second = self.layers(None)
        return (first + second) / 2

    def loss(self, batch: Batch) -> Tensor:
        first, second = self.layers(batch.key)
        output = (first + second) / 2
        loss = self.regularised_bpr_loss(output, batch)
        for rows in map(self.on_device, contrasted_rows(batch)):
            cosines = functional.normalize(output[rows]) @ functional.normalize(first[rows]).T
            contrast = -(cosines / TEMPERATURE).log_softmax(1).diagonal().mean()
            loss = loss + contrast_weight(self.settings) * contrast
        return loss


MODULES = {"mf": Mf, "gmf": Gmf, "lightgcn": LightGcn, "xsimgcl": XSimGcl}


class TorchModel(Model):
    def __init__(self, data: Interactions, settings: ModelSettings, key: int) -> None:
        self._data, self._settings = data, settings
        self.module = MODULES[settings.model](data, settings, key)
        self._adam = torch.optim.Adam(self.module.parameters(), settings.learning_rate)

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self.module.set_edge_weights(weights)
        with torch.enable_grad():
            for batch in epoch_batches(self._data, self._settings, weights, key, erasure):
                self._adam.zero_grad()
                torch.autograd.backward(self.module.loss(batch))
                self._adam.step()

    def fork(self) -> Self:
        return copy.deepcopy(self, {id(self._data): self._data})

    @property
    def embeddings(self) -> Embeddings:
        with torch.no_grad():
            output = self.module().detach().cpu().numpy()
        return Embeddings(*np.split(output, [self._data.n_users])).copy()
