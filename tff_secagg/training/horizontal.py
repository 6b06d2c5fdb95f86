"""Sets up a run in which each client holds some of the rows: FedAvg, or DP-SGD."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data
from tff_secagg.data.batches import FreshBatches
from tff_secagg.experiments.process import Process, State
from tff_secagg.experiments.store.upgrades import MULTIPLIER, SIZED_BITS
from tff_secagg.processes.dp_sgd import RowGradients, build_dp_sgd
from tff_secagg.training import clients, privacy, widths
from tff_secagg.training.baselines import baseline_scores
from tff_secagg.training.job import Job
from tff_secagg.training.models.objective import OUTPUTS, name_of_outputs
from tff_secagg.training.models.optimizers import client_optimizer, server_optimizer
from tff_secagg.training.models.predictor import Predictor
from tff_secagg.training.options.option import required
from tff_secagg.training.options.table import Options
from tff_secagg.training.scores import MOST_SITES, Scorer
from tff_secagg.training.setup import Setup

# DP-SGD holds the gradients of a batch's sampled rows at once: about this many values.
_GRADIENT_VALUES = 2**21
_MOST_ROWS_AT_ONCE = 2**14
_LARGE_INPUT = 30


@dataclasses.dataclass(frozen=True)
class _Algorithm:
    """A process, its clients' batches, and what is said and stored of its noise."""

    process: Process
    batches: FreshBatches
    remarks: tuple[str, ...] = ()
    notes: Mapping[str, object] = dataclasses.field(default_factory=dict)


def set_up(job: Job) -> Setup:
    """Build the process, and the data of each round."""
    options, rows = job.options, job.rows
    model = Predictor(options, rows.fitted_to, job.stored)
    if model.is_adapted and options.is_private and job.stored is None:
        raise sa.InputError(
            "The model has a layer that was adapted to data, whose exact statistics a "
            "private run would give away. Use --standardize, which reads only public "
            "rows, or give the layer public figures as its arguments."
        )
    train = dataclasses.replace(rows.train, x=model.shaped(rows.train.x))
    partition = clients.partition(job, train)
    build = _dp_sgd if options.protects_rows else _fed_avg
    algorithm = build(job, model, partition)
    scorer = Scorer(rows.test, rows.test_sites)
    baselines: dict[str, float] = {}
    if options.baselines:
        baselines = baseline_scores(job, model, train, partition, scorer)

    def evaluate(weights: State) -> dict[str, float]:
        predictions = model.predict(weights, rows.test.x, rows.test.y)
        return scorer.scores(predictions) | baselines

    size = len(partition.client_ids)
    lines = [_describe(job, model, size), *algorithm.remarks]
    if not model.scales_its_input:
        lines += _remarks_on_scale(rows.fitted_to)
    if scorer.has_too_many_sites:
        lines.append(f"There are no scores by site for over {MOST_SITES} sites.")
    return Setup(
        algorithm.process,
        clients.population(job, algorithm.batches),
        evaluate,
        cohort_size=options.cohort or size,
        parameters=model.parameters,
        description="\n".join(lines),
        keras_model_fn=model.build,
        settings={"layers": model.outline},
        notes={**algorithm.notes, OUTPUTS: name_of_outputs(model.objective)},
        aggregator=_describe_robust_mean(options),
    )


def _fed_avg(job: Job, model: Predictor, partition: data.Partition) -> _Algorithm:
    options, names = job.options, partition.client_ids
    weighting = options.client_weighting or "uniform"
    if options.local_steps and weighting == "num_examples" and not options.privacy:
        weighting = "given"  # All clients train on as many rows, whatever they hold.
    batches = partition.batches(
        required(options.batch_size),
        epochs=options.epochs,
        steps=options.local_steps,
        with_sizes=weighting == "given",
    )
    remarks: tuple[str, ...] = ()
    weights = [1]
    if weighting != "uniform" and not options.privacy:
        sizes = (len(partition.arrays(name)["y"]) for name in names)
        weights = [size * (options.epochs or 1) for size in sizes]
    cohort = (options.cohort or len(names)) * (options.sampling_rate or 1)
    sized_bits = widths.sized_bits(job, model.parameters, cohort, weights)
    bits = options.bits or sized_bits
    notes: dict[str, object] = {SIZED_BITS: sized_bits}
    if options.privacy:
        mean = privacy.private_mean(job, len(names), bits)
        aggregator, notes[MULTIPLIER] = mean.aggregator, mean.multiplier
        remarks = (privacy.noise_forecast(options, mean, model.parameters),)
    else:
        aggregator = _mean(options, max(weights), cohort, bits)
    metrics_aggregator = None  # By default the metrics go through a secure sum.
    if options.plain:
        metrics_aggregator = tff.learning.metrics.sum_then_finalize
    process = sa.build_fed_avg(
        model.model_fn,
        client_optimizer(options),
        server_optimizer(options),
        model_aggregator=aggregator,
        metrics_aggregator=metrics_aggregator,
        faulty_clients=bool(options.faults),
        client_weighting=weighting,
        proximal_strength=options.proximal_strength,
    )
    return _Algorithm(process, batches, remarks, notes)


def _dp_sgd(job: Job, model: Predictor, partition: data.Partition) -> _Algorithm:
    options = job.options
    assert isinstance(options.clip, int | float)  # A quantile and "off" are refused.
    if model.class_weights is not None and job.rows.facts.has_sequence_labels:
        raise sa.InputError(
            "Where ε protects rows, --class-weights needs one label for each row."
        )
    rate, multiplier = required(options.row_rate), privacy.row_noise(job)
    gradients = RowGradients(
        model.build, model.objective.loss(), rate, options.clip, model.class_weights
    )
    adam = server_optimizer(options)
    process = build_dp_sgd(gradients, model.batch_spec, multiplier, adam)
    at_once = min(_GRADIENT_VALUES / model.parameters / rate, _MOST_ROWS_AT_ONCE)
    remarks = [
        f"A round is one step of DP-SGD: each row joins with chance {rate:g}, its "
        f"gradient is clipped to {options.clip:g}, and the noise multiplier is "
        f"{multiplier:.3g}."
    ]
    if not model.trains_as_it_predicts:
        remarks.append(
            "The model runs as it does when predicting, so dropout is off and batch "
            "normalisation keeps its statistics."
        )
    batches = partition.batches(max(round(at_once), 1))
    return _Algorithm(process, batches, tuple(remarks), {MULTIPLIER: multiplier})


def _describe(job: Job, model: Predictor, size: int) -> str:
    options = job.options
    text = f"Training {model.parameters:,} parameters"
    if not options.privacy:  # ε does not cover their number.
        text += f" on {len(job.rows.train):,} examples,"
    text += f" over {size:,} clients ({options.partition} partition), "
    if options.sampling_rate:
        text += f"about {round(size * options.sampling_rate):,} a round."
    else:
        text += f"{options.cohort or size:,} a round."
    if options.local_steps:
        text += f" Each takes {options.local_steps:,} steps."
    if model.takes_bytes:
        text += " The model's Embedding gets the bytes undivided."
    return text


def _remarks_on_scale(table: data.Examples) -> list[str]:
    if table.columns is None:
        return []
    largest = np.abs(table.x).max(0)
    if largest.max() <= _LARGE_INPUT:
        return []
    return [
        f"The model gets the columns unscaled, and {table.columns[largest.argmax()]!r} "
        f"reaches {largest.max():g}. Most models then learn little: add --standardize."
    ]


def _describe_robust_mean(options: Options) -> str:
    if options.plain or options.privacy or options.is_verified:
        return ""
    steps = []
    for step, norm in ("zeroing", options.zero), ("clipping", options.clip):
        if isinstance(norm, dict):
            steps.append(f"{step} by an adaptive norm")
        elif norm != "off":
            steps.append(f"{step} at {norm:g}")
    return f"robust_mean, with {' and '.join(steps) or 'no zeroing or clipping'}"


def _mean(
    options: Options, max_weight: int, cohort: float, bits: int | None
) -> tff.aggregators.WeightedAggregationFactory:
    if options.plain:
        return tff.aggregators.MeanFactory()
    if options.is_verified:
        clip = required(privacy.norm_setting(options.clip))  # "off" is refused.
        return sa.verified_mean(clip=clip, max_weight=max_weight)
    mean = functools.partial(
        sa.robust_mean,
        zero=privacy.norm_setting(options.zero),
        clip=privacy.norm_setting(options.clip),
        max_weight=max_weight,
    )
    if options.wire_bits:
        most = widths.largest_cohort(options, cohort)
        return mean(wire_bits=options.wire_bits, expected_clients=most)
    return mean(bits=bits, rounding=required(options.rounding))
