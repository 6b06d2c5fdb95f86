"""The 784-128-10 network in PyTorch, for pfl-research and for `build_numpy_fed_avg`."""

import threading

import torch

from benchmarks.updates import BATCH, LEARNING_RATE, first_weights

_of_thread = threading.local()


class Network(torch.nn.Sequential):
    """It starts from the weights of the Keras model, and notes each batch's loss."""

    def __init__(self):
        super().__init__(
            torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
        )
        first = first_weights([(784, 128), (128,), (128, 10), (10,)])
        for parameter, array in zip(self.parameters(), first, strict=True):
            parameter.data.copy_(torch.from_numpy(array.T))
        self.losses = []

    def loss(self, x, y):
        loss = torch.nn.functional.cross_entropy(self(x), y.long())
        self.losses.append(loss.item())
        return loss

    def arrays(self):
        return [parameter.detach().numpy() for parameter in self.parameters()]


def fit(weights, client):
    """Take the steps that pfl takes for a client, with one network for each thread."""
    if not hasattr(_of_thread, "network"):
        _of_thread.network = Network()
    network, (x, y) = _of_thread.network, client
    for own, given in zip(network.arrays(), weights, strict=True):
        own[...] = given
    network.losses.clear()
    optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE)
    for start in range(0, len(y), BATCH):
        optimizer.zero_grad()
        network.loss(x[start : start + BATCH], y[start : start + BATCH]).backward()
        optimizer.step()
    loss = sum(network.losses) / len(network.losses)
    return network.arrays(), len(y), {"loss": loss}
