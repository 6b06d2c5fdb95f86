"""FedAvg on a 784-128-10 network in Apple's pfl-research, summed in the clear.

It runs in an environment of its own. For each line that it reads, it makes that round's
data, runs the round, and prints its wall seconds and mean training loss.
"""

import json
import statistics
import sys
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks import torch_network
from benchmarks.updates import BATCH, LEARNING_RATE, examples

ROUNDS = 10**6  # It stops when its input ends.


class Network(torch_network.Network):
    """With the other method that pfl asks for."""

    @torch.no_grad()
    def metrics(self, x, y):
        total = torch.nn.functional.cross_entropy(self(x), y.long(), reduction="sum")
        return {"loss": Weighted(total.item(), len(y))}


class Rounds(TrainingProcessCallback):
    """Waits for each round's turn, and makes its data off the clock."""

    def __init__(self, clients, network):
        self.clients, self.network = clients, network

    def on_train_begin(self, *, model):
        self.wait()
        return Metrics()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        seconds = time.perf_counter() - self.started
        print(json.dumps([seconds, statistics.fmean(self.network.losses)]), flush=True)
        return not self.wait(), Metrics()

    def wait(self):
        if line := sys.stdin.readline():
            made = examples(self.clients, int(line))
            self.data = [tuple(map(torch.from_numpy, own)) for own in made]
            self.network.losses.clear()
            self.started = time.perf_counter()
        return bool(line)

    def dataset(self, client):
        return Dataset(self.data[client], user_id=str(client))


def main(clients):
    network = Network()
    rounds = Rounds(clients, network)
    everyone = get_user_sampler("minimize_reuse", list(range(clients)))
    data = FederatedDataset(rounds.dataset, everyone)
    # pfl always evaluates in round 0, which is the warm-up here.
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=ROUNDS,
            evaluation_frequency=ROUNDS,
            train_cohort_size=clients,
            val_cohort_size=0,
        ),
        SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(
            network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)
        ),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=BATCH,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[rounds],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
