"""What federated training is compared with: each client alone, and all rows pooled.

Each baseline is the run's model, from the same first weights, trained for as many
rounds by one client in the clear. That client's batches are as large as all of a
cohort's together, so that its steps are no noisier than the federated ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data
from tff_secagg.data.batches import draw_batches
from tff_secagg.data.checks import Array
from tff_secagg.experiments.process import State, initial_state
from tff_secagg.experiments.progress import progress_bar
from tff_secagg.experiments.streams import Purpose
from tff_secagg.support import limits
from tff_secagg.training.job import Job
from tff_secagg.training.models.optimizers import client_optimizer, server_optimizer
from tff_secagg.training.models.predictor import Predictor
from tff_secagg.training.options.option import required
from tff_secagg.training.scores import Predictions, Scorer


def baseline_scores(
    job: Job,
    model: Predictor,
    train: data.Examples,
    partition: data.Partition,
    scorer: Scorer,
) -> dict[str, float]:
    """Train the baselines, and return their scores as "pooled_…" and "alone_…"."""
    test, names = job.rows.test, partition.client_ids
    # A public file may have sites that do not train, and so have no model.
    by_site = bool(scorer.sites) and scorer.sites.keys() <= set(names)
    if by_site := by_site and job.options.partition == "client":
        names = list(scorer.sites)
    with (
        sa.simulate(sa.Plaintext(), min_clients=1),
        progress_bar(0, len(names) + 1, "baseline", not job.options.quiet) as bar,
    ):
        trainer = _Trainer(job, model, len(partition.client_ids))
        pooled = model.predict(trainer.weights(train.arrays()), test.x, test.y)
        bar.update()
        alone = []
        for name in names:
            rows = scorer.sites[name] if by_site else slice(None)
            weights = trainer.weights(partition.arrays(name))
            alone.append(model.predict(weights, test.x[rows], test.y[rows]))
            bar.update()
    if by_site:  # Each site's model predicts that site's test rows.
        order = np.argsort(np.concatenate(list(scorer.sites.values())))
        alone_scores = scorer.scores(Predictions.joined(alone).take(order))
    else:  # Each client's model predicts all of them.
        alone_scores = pd.DataFrame(map(scorer.scores, alone)).mean().to_dict()
    return _named("pooled", scorer.scores(pooled)) | _named("alone", alone_scores)


def _named(baseline: str, scores: Mapping[str, float]) -> dict[str, float]:
    return {
        f"{baseline}_{name}": score
        for name, score in scores.items()
        if not name.startswith("majority_share")  # No model changes it.
    }


class _Trainer:
    """Trains the run's model at one client."""

    def __init__(self, job: Job, model: Predictor, clients: int) -> None:
        self._job = job
        options = job.options
        self._process = sa.build_fed_avg(
            model.model_fn,
            client_optimizer(options),
            server_optimizer(options),
            model_aggregator=tff.aggregators.MeanFactory(),
            metrics_aggregator=sa.no_metrics(),
            proximal_strength=options.proximal_strength,
        )
        self._start, _ = initial_state(self._process, model.build, options.seed)
        batch_size = required(options.batch_size)
        self._batch_size = min(
            batch_size * (options.cohort or clients), limits.BATCH_SIZE
        )
        epoch = len(job.rows.train) / clients / batch_size
        self._steps = options.local_steps or math.ceil(epoch * required(options.epochs))

    def weights(self, arrays: Mapping[str, Array]) -> State:
        """Return the weights after all rounds on these rows."""
        state = self._start
        for round_ in range(1, self._job.options.rounds + 1):
            seed = self._job.streams.seed_for(Purpose.BATCHES, round_)
            batches = draw_batches(arrays, self._batch_size, seed, steps=self._steps)
            state = self._process.next(state, [batches]).state
        return self._process.get_model_weights(state)
