"""The kernels' losses and gradients, against their formulas and against PyTorch."""

import numpy as np
import pytest
import torch

from helpers import blocks, interactions
from ruleagent.core.settings import ModelSettings
from ruleagent.models import GRADIENT_MODELS, model_for, tuning_space
from ruleagent.models.base import Triples, changed
from ruleagent.models.batched import Adam, Batch, batch_triples
from ruleagent.models.bpr import sgd_steps
from ruleagent.models.loss_eraser import erase
from ruleagent.models.pytorch import MODULES, TorchModel
from ruleagent.models.trainer import fit, pair_losses
from ruleagent.models.xsimgcl import NOISE, TEMPERATURE, draw_noise


def small_batch(name):
    data = interactions([(0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 3)], 3, 5)
    weights = np.array([1, 0.3, 2, 1, 0.5, 0], np.float32)
    negatives, noisy = np.array([[2, 4, 0, 3, 0, 1], [1, -1, 2, -1, 3, -1]], np.int32)
    reversals = np.full(6, 0.4, np.float32)
    settings = ModelSettings(
        model=name, optimiser="adam", dimension=4, learning_rate=1, regularisation=0, contrast=0.3, epochs=1
    )
    terms = [
        batch_triples(data, np.arange(6), negatives, weights, np.ones(6, np.float32)),
        batch_triples(data, np.arange(6), noisy, 0.2 * weights, reversals),
    ]
    return data, weights, negatives, noisy, settings, Batch(terms, 0.1, 7)


def kernel_model(data, settings):
    model = model_for(settings)(data, settings, 0)
    model.adam.table[:] = np.random.default_rng(0).standard_normal(model.adam.table.shape)
    return model


def module_with(table, data, settings):
    module = MODULES[settings.model](data, settings, 0)
    torch.nn.utils.vector_to_parameters(torch.tensor(table.ravel()), module.parameters())
    return module


def gradient_of(module):
    return np.vstack([parameter.grad for parameter in module.parameters()])


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_batched_gradients_match_the_formulas_and_autograd(name):
    data, weights, negatives, noisy, settings, batch = small_batch(name)
    model = kernel_model(data, settings)
    start = model.adam.table.astype(float)
    users, items = data.users, data.items + 3

    edges = np.zeros((8, 8))
    edges[users, items] = edges[items, users] = weights
    roots = np.sqrt(np.maximum(edges.sum(axis=1), 1e-30))
    graph = edges / roots / roots[:, None]

    def perturbed(layer, number):
        directions, chosen = draw_noise(layer.shape, 7, number)
        np.testing.assert_allclose(np.linalg.norm(directions, axis=1), NOISE, rtol=1e-5)
        return layer + np.sign(layer) * directions[chosen]

    def contrast(left, right):
        left, right = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (left, right))
        odds = np.exp(left @ right.T / TEMPERATURE)
        return -np.log(np.diag(odds) / odds.sum(axis=1)).mean()

    def loss(table):
        output, extra = table, 0
        if name == "gmf":
            output = np.vstack([table[:3] * table[-1], table[3:-1]])
            extra = 0.1 / 2 * (weights > 0).sum() * (table[-1] ** 2).mean()
        elif name == "lightgcn":
            output = (table + graph @ table + graph @ graph @ table) / 3
        elif name == "xsimgcl":
            first = perturbed(graph @ table, 0)
            output = (first + perturbed(graph @ first, 1)) / 2
            extra = 0.3 * sum(contrast(output[rows], first[rows]) for rows in ([0, 1, 2], [3, 4, 5]))

        def ranking(rivals, scale):
            margin = (output[users] * (output[items] - scale * output[rivals + 3])).sum(axis=1)
            return (weights * (rivals >= 0) * np.logaddexp(0, -margin)).mean()

        squares = (table[users] ** 2 + table[items] ** 2 + table[negatives + 3] ** 2).sum(axis=1)
        return (
            ranking(negatives, 1) + 0.2 * ranking(noisy, 0.4) + 0.1 / 2 * squares[weights > 0].sum() + extra
        )

    model.set_edge_weights(weights)
    model.set_gradient(batch, model.forward(batch.key))
    nudges = 1e-6 * np.eye(start.size).reshape(-1, *start.shape)
    expected = [(loss(start + nudge) - loss(start - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(model.adam.gradient.ravel(), expected, atol=1e-5)

    module = module_with(model.adam.table, data, settings)
    module.set_edge_weights(weights)
    by_autograd = module.loss(batch)
    by_autograd.backward()
    assert by_autograd.item() == pytest.approx(loss(start), rel=1e-5)
    np.testing.assert_allclose(model.adam.gradient, gradient_of(module), atol=1e-5)


def test_a_step_of_sgd_follows_autograd():
    data, *_, settings, _ = small_batch("mf")
    table = kernel_model(data, settings).adam.table
    triple = Triples(*np.int32([[1], [4], [6]]), np.float32([0.7]), np.float32([0.4]))
    module = module_with(table, data, settings)
    module.loss(Batch([triple], 0.1, 0)).backward()
    stepped = table.copy()
    sgd_steps(stepped, stepped, triple, 0.01, 0.1)
    np.testing.assert_allclose((table - stepped) / 0.01, gradient_of(module), atol=1e-4)


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_whole_trainings_and_their_losses_agree_with_pytorch(name):
    data = blocks().train
    weights = np.resize([1, 0.3, 1, 0, 0.6], len(data))
    on_torch = changed(tuning_space(name, device="cpu").start, epochs=2, learning_rate=0.003, averaged=False)
    losses = []
    for settings in (changed(on_torch, device=None), on_torch):
        model = erase(
            fit(data, weights, changed(settings, steps_per_epoch=2), 0), data, weights, weights, 0.1, 1
        )
        losses.append(pair_losses(model, data, 2))
    assert isinstance(model, TorchModel)
    assert losses[0].mean() < 0.68
    np.testing.assert_allclose(*losses, atol=2e-3)


def test_adam_follows_its_formula_for_idle_rows_too():
    adam = Adam(np.zeros((1, 2), np.float32), 0.1)
    values = mean = square = np.zeros(2)
    for step, gradient in enumerate(np.array([[1, -2], [0.5, 0], [-3, 0]]), 1):
        adam.gradient += gradient
        adam.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        values = values - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(adam.table[0], values, rtol=1e-5)
