"""The one table of the options of a training run. A new option is one field.

A field of `Options` has the option's type and its `Option` entry: the help, the
default, the rules for when it applies, and how ``run.json`` stores it. The command's
flag is the field's name with "-" for "_".

Defaults are filled in from top to bottom, so a default or a rule may read the options
that were given and those above it. An option that does not apply to a run is None, as
``epochs`` is in a vertical one.
"""

# `resolve.entries` reads the annotations, so they must not be postponed into strings.
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from tff_secagg.protocols.catalogue import PROTOCOLS
from tff_secagg.support import limits
from tff_secagg.training.options import option, values
from tff_secagg.training.options.option import Alternative, DataFacts, Option
from tff_secagg.training.options.values import Norm, count, positive

DELTA = 1e-5
# With fewer clients than this, noise that hides a whole client swamps their mean.
FEWEST_PROTECTED_CLIENTS = 50
_FEWEST_LOCAL_STEPS = 4
# A Gaussian prior on the weights, which counts for less the more rows there are.
_WEIGHT_DECAY_BY_ROWS = 10

Rule = option.Rule["Options"]


def protocol_defaults(name: str) -> dict[str, object]:
    """Return the settings that a protocol takes, each with its default."""
    fields = dataclasses.fields(PROTOCOLS[name])  # type: ignore[arg-type]
    return {field.name: field.default for field in fields if field.init}


def _protocol_with(*settings: str) -> Rule:
    """The rule that the protocol has these settings."""
    names = [n for n in PROTOCOLS if set(settings) <= set(protocol_defaults(n))]
    refusal = f"{{}} goes with --protocol {' or '.join(names)}."
    return Rule(lambda o: o.protocol in names, refusal)


def _provable(holds: Callable[["Options"], object], what: str = "{}") -> Rule:
    """A rule that applies only where servers check the uploads."""
    refusal = f"--protocol verified and --verify cannot go with {what}"
    return Rule(
        lambda o: not o.is_verified or holds(o), f"{refusal}: no proof covers it."
    )


def _for_rows(holds: Callable[["Options"], object], what: str = "{}") -> Rule:
    """A rule that applies only where ε protects rows."""
    return Rule(
        lambda o: not o.protects_rows or holds(o),
        f"--privacy-unit row cannot go with {what}.",
    )


def _default_clip(options: "Options") -> Norm:
    if options.is_correlated or options.protects_rows:
        return 1.0
    if options.is_private or options.is_verified:
        return {"quantile": 0.5}
    return {"quantile": 0.8}


def _default_zero(options: "Options") -> Norm:
    if options.is_private or options.is_verified:
        return "off"
    return {"quantile": 0.98}


def _default_learning_rate(options: "Options", data: DataFacts) -> float | None:
    if options.vertical:
        return None  # Vertical runs store none, and `vertical.py` has their own.
    if options.task == "regression":
        return 0.01
    if data.is_tabular and not options.is_private:
        return 0.05
    return 0.1


def _default_server_learning_rate(options: "Options", data: DataFacts) -> float:
    if options.protects_rows and data.is_tabular:
        return 0.005
    if options.server_optimizer == "adam":
        return 0.01
    return 1.0


def _default_rounds(options: "Options") -> int:
    if options.vertical:
        return 30
    if options.protects_rows:  # A round is one step.
        return 100
    return 50


def _default_local_steps(options: "Options", data: DataFacts) -> int | None:
    """Give each client an average client's epoch.

    With an epoch of its own, a large client would take more steps and have more weight
    too. That counts its size twice, which costs accuracy where sites differ.
    """
    if options.epochs or options.is_private or not data.is_tabular:
        return None
    rows = data.rows / (options.clients or data.named_clients or 1)
    steps = math.ceil(rows / option.required(options.batch_size))
    return min(max(steps, _FEWEST_LOCAL_STEPS), limits.EPOCHS)


def _default_weight_decay(options: "Options", data: DataFacts) -> float:
    if options.is_private or not data.is_tabular:  # The number of rows is secret.
        return 0.0
    return _WEIGHT_DECAY_BY_ROWS / data.rows


def _default_partition(options: "Options", data: DataFacts) -> str:
    if data.named_clients:
        return "client"
    if data.has_sequence_labels:
        return "iid"
    if data.has_public_rows and not options.alpha:
        return "iid"  # So that a row's client does not depend on its label.
    return "dirichlet"


def _default_clients(options: "Options", data: DataFacts) -> int:
    if data.has_public_rows:  # The number of protected rows must not show.
        return 20
    return min(20, data.rows)


def _default_min_clients(options: "Options") -> int:
    if options.sampling_rate and options.is_private:
        # Skipping a small cohort would reveal its size, which amplification forbids.
        return 0
    return min(3, options.vertical or 3)


_HORIZONTAL = Rule(lambda o: not o.vertical, "--vertical cannot go with {}.")
_SECURE = Rule(lambda o: not o.plain, "--plain cannot go with {}.")
_MEAN = (_SECURE, _HORIZONTAL)
_PRIVATE = (
    *_MEAN,
    Rule(lambda o: o.is_private, "{} needs --noise-multiplier or --epsilon."),
)
_OWN_DATA = Rule(lambda o: o.data is not None, "{} needs --data.")
_NO_PUBLIC_FILE = Rule(lambda o: o.public is None, "--public cannot go with {}.")
_OWN_MODEL = Rule(
    lambda o: o.model is not None,
    "{} goes with --model; the built-in models scale by themselves.",
)
_BUILT_IN_MODEL = Rule(
    lambda o: o.model is None,
    "{} is for the built-in model. Give your own a kernel_regularizer.",
)
_NAMED_OPTIMIZER = Rule(
    lambda o: isinstance(o.server_optimizer, str),
    "An optimizer of your own has its rate already, so leave {} out.",
)
_NO_LOCAL_STEPS = Rule(lambda o: not o.local_steps, "--local-steps cannot go with {}.")
_CLASSES = Rule(lambda o: o.task != "regression", "Regression has no classes for {}.")
_UNPROTECTED = Rule(
    lambda o: not o.is_private,
    "{} would train on protected rows without noise. Ask for it in a run that is not "
    "private.",
)
_ROWS = Rule(lambda o: o.privacy_unit != "client", "{} goes with --privacy-unit row.")
_ROWS_ARE_DEALT = Rule(
    lambda o: o.partition != "client",
    "{} cannot go with a partition by the data's own clients. To deal the rows out "
    "anew, add --partition dirichlet, iid or shards.",
)
_DIRICHLET = Rule(
    lambda o: o.partition == "dirichlet", "{} goes with --partition dirichlet."
)
_CLIPPED_IF_PRIVATE = Rule(
    lambda o: not (o.is_private and o.clip == "off"),
    "Privacy needs clipping, so it cannot go with {} off.",
)
_BOUNDED = Rule(
    lambda o: not o.clip == o.zero == "off",
    "{} needs a range to encode: leave --clip or --zero on.",
)
_MODULAR = Rule(
    lambda o: o.protocol != "threshold",
    "--protocol threshold cannot go with {}: it would add in a wider field, and show "
    "the carries.",
)
_NO_WIRE_BITS = Rule(lambda o: not o.wire_bits, "--wire-bits cannot go with {}.")
_NOT_PRIVATE = Rule(
    lambda o: not o.is_private, "Privacy chooses its own rounding; leave {} out."
)
_FIXED_IF_CORRELATED = Rule(
    lambda o: not (o.is_correlated and isinstance(o.clip, dict)),
    "--privacy correlated needs a fixed {}, not a quantile.",
)
_NOT_CORRELATED = Rule(
    lambda o: not o.is_correlated, "--privacy correlated cannot go with {}."
)
_NO_ZEROING_IF_CORRELATED = Rule(
    lambda o: not o.is_correlated or o.zero in (None, "off"), _NOT_CORRELATED.refusal
)
_SAMPLED = (
    Rule(lambda o: not o.cohort, "--cohort cannot go with {}."),
    Rule(lambda o: o.privacy in (None, "central"), "{} goes with --privacy central."),
)
_NO_EPSILON = Rule(lambda o: not o.epsilon, "--epsilon cannot go with {}.")
_ATTACKED = Rule(lambda o: o.attackers, "{} needs --attackers.")
_WEIGHTED = Rule(lambda o: not o.is_private, "A private mean has no weights for {}.")
_VERIFIED = Rule(
    lambda o: o.is_verified, "{} goes with --protocol verified or --verify."
)
_FED_AVG = _for_rows(lambda o: False)
_HORIZONTAL_IF_VERIFIED = _provable(lambda o: not o.vertical, "--vertical")


# An entry begins with what users see, and goes on with how the option behaves.
# fmt: off
@dataclasses.dataclass(frozen=True)
class Options:
    """The configuration of a training run. `resolve.py` makes one."""

    rounds: Annotated[int, Option(
        "default: 50; 30 if vertical; 100 if ε protects rows", count, "N",
        section="run", default=_default_rounds, stored_as="note")]
    seed: Annotated[int, Option(
        "fixes all but keys and noise (default: 0)", values.seed, "S", default=0)]
    out: Annotated[Path | None, Option(
        "the run's folder (default: a new one in runs/)", str, "DIR", stored_as=None)]
    resume: Annotated[bool | None, Option("continue the run in --out", stored_as=None)]
    overwrite: Annotated[bool | None, Option(
        "replace the run in --out", stored_as=None)]
    evaluate_every: Annotated[int, Option(
        "rounds", count, "N", default=1, stored_as="note")]
    checkpoint_every: Annotated[int, Option(
        "rounds", count, "N", default=1, stored_as="note")]
    baselines: Annotated[bool | None, Option(
        "also train each client alone, and all rows pooled",
        rules=[_HORIZONTAL, _UNPROTECTED], stored_as="note")]
    tensorboard: Annotated[bool | None, Option(
        "also log to DIR/tensorboard", stored_as="note")]
    scheduler: Annotated[str | None, Option(
        "run clients on this Dask cluster", str, "ADDRESS", stored_as=None)]
    quiet: Annotated[bool | None, Option("show no progress bar", stored_as=None)]

    # The data and the model are compared by their content, so their paths may move.
    data: Annotated[object, Option(
        "a table, a folder of sites' tables, NPZ, IDX or LEAF; repeat it for sites "
        "(default: digits)", str, "PATH", section="data",
        repeatable=True, takes_objects=True, stored_as="note")]
    label: Annotated[str | None, Option(
        "the column or array of labels", str, "COLUMN",
        single=True, rules=[_OWN_DATA])]
    client: Annotated[str | None, Option(
        "the one that names each row's client", str, "COLUMN",
        single=True, rules=[_OWN_DATA])]
    ignore: Annotated[Sequence[str], Option(
        "leave it out; repeatable", str, "COLUMN",
        repeatable=True, default=[], rules=[_OWN_DATA])]
    categorical: Annotated[Sequence[str], Option(
        "take its values for categories; repeatable", str, "COLUMN",
        repeatable=True, default=[], rules=[_OWN_DATA], in_older_runs=[])]
    keep: Annotated[Sequence[str], Option(
        "use it though it looks like an id; repeatable", str, "COLUMN",
        repeatable=True, default=[], rules=[_OWN_DATA], in_older_runs=[])]
    missing: Annotated[Sequence[str], Option(
        "take it for a gap; repeatable", str, "WORD",
        repeatable=True, default=[], rules=[_OWN_DATA], in_older_runs=[])]
    task: Annotated[str | None, Option(
        "predict a class (the default) or a number", str.lower,
        choices=["classification", "regression"],
        rules=[_OWN_DATA], in_older_runs="classification")]
    header: Annotated[int | None, Option(
        "the row that names the columns", values.header, "ROW|none",
        rules=[_OWN_DATA], stored_as="note")]
    separator: Annotated[str | None, Option(
        "between a table's cells", values.separator, "CHAR|tab",
        rules=[_OWN_DATA], stored_as="note")]
    encoding: Annotated[str | None, Option(
        "of the text, such as cp1251", str, "NAME",
        rules=[_OWN_DATA], stored_as="note")]
    decimal: Annotated[str | None, Option(
        "a table's . or ,", str, "MARK", choices=[".", ","], rules=[_OWN_DATA])]
    public: Annotated[object, Option(
        "rows to fit the scaling to and to score on", str, "FILE",
        single=True, takes_objects=True, rules=[_OWN_DATA], stored_as="note")]
    public_share: Annotated[float | None, Option(
        "or take this share of the clients or rows for that", values.open_fraction, "F",
        rules=[_OWN_DATA, _NO_PUBLIC_FILE])]
    partition: Annotated[str | None, Option(
        "default: client if the data names any, else dirichlet, or iid beside public "
        "rows", str, choices=["dirichlet", "iid", "shards", "client"],
        default_from_data=_default_partition, rules=[_HORIZONTAL])]
    clients: Annotated[int | None, Option(
        "to deal rows to (default: 20)", count, "N", most=limits.CLIENTS,
        default_from_data=_default_clients, rules=[_HORIZONTAL, _ROWS_ARE_DEALT])]
    alpha: Annotated[float | None, Option(
        "less gives more label skew (default: 0.5)", positive,
        # Whether it applies depends on the partition, and so on the data.
        default_from_data=lambda o, data: 0.5, rules=[_HORIZONTAL, _DIRICHLET])]
    cohort: Annotated[int | None, Option(
        "clients a round (default: all)", count, "N",
        most=limits.CLIENTS, rules=[_HORIZONTAL])]
    sampling_rate: Annotated[float | None, Option(
        "or each client's chance to be in a round", values.open_fraction, "Q",
        rules=[_HORIZONTAL, _FED_AVG, *_SAMPLED])]
    vertical: Annotated[int | None, Option(
        "split features over N owners", count, "N", most=limits.OWNERS)]

    model: Annotated[object, Option(
        "builds your Keras model", str, "FILE.py|MODULE[:FUNCTION]", section="training",
        single=True, takes_objects=True, rules=[_HORIZONTAL], stored_as="note")]
    standardize: Annotated[bool | None, Option(
        "centre and scale its input first", rules=[_OWN_MODEL])]
    batch_size: Annotated[int | None, Option(
        "default: 20, or 128 if vertical", count, "N", most=limits.BATCH_SIZE,
        default=lambda o: None if o.vertical else 20, rules=[_FED_AVG])]
    local_steps: Annotated[int | None, Option(
        "batches at each client a round (default, for a table: an average epoch)",
        count, "N", most=limits.EPOCHS,
        default_from_data=_default_local_steps, rules=[_HORIZONTAL, _FED_AVG])]
    epochs: Annotated[int | None, Option(
        "or passes over each client's rows (default, for other data: 1)", count, "N",
        most=limits.EPOCHS, default_from_data=lambda o, data: 1,
        rules=[_HORIZONTAL, _FED_AVG, _NO_LOCAL_STEPS])]
    learning_rate: Annotated[float | None, Option(
        "default: 0.1; 0.05 for a table; 0.01 if vertical or regression", positive, "R",
        default_from_data=_default_learning_rate, rules=[_FED_AVG])]
    weight_decay: Annotated[float | None, Option(
        "of the built-in model (default: 10 / rows for a table, else 0)",
        values.size, "L", default_from_data=_default_weight_decay,
        rules=[_HORIZONTAL, _BUILT_IN_MODEL])]
    proximal_strength: Annotated[float, Option(
        "FedProx's pull towards the round's model", values.size, "MU",
        default=0.0, rules=[_HORIZONTAL, _FED_AVG], in_older_runs=0.0)]
    class_weights: Annotated[str | Mapping[str, float] | None, Option(
        "in the loss", values.class_weights, "balanced|CLASS=W,...",
        single=True, rules=[_HORIZONTAL, _CLASSES])]
    client_weighting: Annotated[str | None, Option(
        "in the mean", str.lower, choices=["num_examples", "uniform"],
        default="num_examples", rules=[_HORIZONTAL, _WEIGHTED],
        in_older_runs="num_examples")]
    server_optimizer: Annotated[object, Option(
        "FedAvgM (the default), FedAvg or FedAdam", str,
        choices=["momentum", "sgd", "adam"], takes_objects=True,
        default=lambda o: "adam" if o.protects_rows else "momentum",
        rules=[_HORIZONTAL,
               _for_rows(lambda o: o.server_optimizer in (None, "adam"),
                         "any {} but adam")])]
    server_learning_rate: Annotated[float | None, Option(
        "default: 1; 0.01 for adam; 0.005 if ε protects a table's rows", positive, "R",
        default_from_data=_default_server_learning_rate,
        rules=[_HORIZONTAL, _NAMED_OPTIMIZER])]
    faults: Annotated[Sequence[str] | None, Option(
        "the first clients multiply their updates by these, such as nan,1e6",
        values.factors, "F,F,...", single=True, rules=[_HORIZONTAL, _FED_AVG])]
    plain: Annotated[bool | None, Option(
        "the baseline: no secrecy, clipping or zeroing", rules=[_HORIZONTAL])]

    protocol: Annotated[str | None, Option(
        "how sums are hidden (default: additive)", str.lower, section="protocol",
        choices=list(PROTOCOLS),
        default=lambda o: "plaintext" if o.verify else "additive",
        rules=[_SECURE, _HORIZONTAL_IF_VERIFIED,
               _for_rows(lambda o: o.protocol != "verified", "{} verified")])]
    verify: Annotated[bool | None, Option(
        "reject what verified would, in the clear and far quicker",
        rules=[_SECURE, _HORIZONTAL_IF_VERIFIED, _FED_AVG, _protocol_with("verify")])]
    servers: Annotated[int | None, Option(
        "default: 2, or 5 for threshold", count, "N", most=limits.SERVERS,
        default=lambda o: protocol_defaults(o.protocol)["servers"],
        rules=[_SECURE, _protocol_with("servers")])]
    threshold: Annotated[int | None, Option(
        "servers needed (default: most)", count, "T", most=limits.SERVERS,
        default=lambda o: o.servers // 2 + 1,
        rules=[_SECURE, _protocol_with("servers", "threshold")])]
    dropout: Annotated[float, Option(
        "chance that a client vanishes", values.rate, "RATE",
        default=0.0, rules=[_HORIZONTAL])]
    min_clients: Annotated[int, Option(
        "in any sum (default: 3)", count, "N",
        most=limits.CLIENTS, default=_default_min_clients)]
    network: Annotated[str | None, Option(
        "time rounds on phones or hospitals, on figures, or both, as in "
        "phones,deadline=20 or uplink=1e6,latency=0.05", str, "SPEC")]

    attackers: Annotated[float | None, Option(
        "the share of clients that cheat", values.fraction, "SHARE", section="attack",
        rules=[*_MEAN, _FED_AVG])]
    attack_scale: Annotated[float | None, Option(
        "they multiply their clipped updates by this", values.finite, "F",
        rules=[_ATTACKED])]
    attack_noise: Annotated[float | None, Option(
        "and add noise of this deviation", positive, "SIGMA", rules=[_ATTACKED])]
    attack_within_bound: Annotated[bool | None, Option(
        "then resize to just under the clipping norm", rules=[_ATTACKED])]
    attack_weight: Annotated[float | None, Option(
        "they claim this many examples", values.size, "W",
        rules=[_ATTACKED, _WEIGHTED])]
    attack_vote: Annotated[str | None, Option(
        "they tell each quantile this of their norm", str, choices=["above", "below"],
        rules=[_ATTACKED])]
    attack_forge: Annotated[str | None, Option(
        "they send these forged", str, choices=["shares", "proof"],
        rules=[_ATTACKED, _VERIFIED])]

    clip: Annotated[Norm | None, Option(
        "or above a fixed norm", values.norm, "NORM|off", section="aggregation",
        alternative=Alternative(
            "--clip-quantile",
            "clip updates above this quantile of L2 norms (default: 0.8)",
            values.quantile, "Q"),
        default=_default_clip,
        rules=[*_MEAN, _CLIPPED_IF_PRIVATE, _FIXED_IF_CORRELATED,
               _for_rows(lambda o: not isinstance(o.clip, dict), "{}-quantile"),
               _provable(lambda o: o.clip != "off", "{} off")])]
    zero: Annotated[Norm | None, Option(
        "or above a fixed norm", values.norm, "NORM|off",
        alternative=Alternative(
            "--zero-quantile",
            "zero updates above this quantile of L∞ norms (default: 0.98)",
            values.quantile, "Q"),
        default=_default_zero,
        rules=[*_MEAN, _FED_AVG, _NO_ZEROING_IF_CORRELATED,
               _provable(lambda o: o.zero in (None, "off"))])]
    wire_bits: Annotated[float | None, Option(
        "compress uploads to this for each parameter; it may be under 1", positive, "B",
        rules=[*_MEAN, _FED_AVG, _NOT_CORRELATED, _MODULAR,
               _provable(lambda o: False)])]
    bits: Annotated[int | None, Option(
        "or round to this, and add room for the cohort", count, "B",
        rules=[_SECURE, _FED_AVG, _BOUNDED, _NOT_CORRELATED, _NO_WIRE_BITS,
               _provable(lambda o: False)])]
    rounding: Annotated[Literal["nearest", "stochastic"] | None, Option(
        "to those bits", str, choices=["nearest", "stochastic"], default="nearest",
        rules=[*_MEAN, _NOT_PRIVATE, _NO_WIRE_BITS,
               _provable(lambda o: o.rounding != "stochastic")])]

    noise_multiplier: Annotated[float | None, Option(
        "noise / sensitivity", positive, "Z", section="differential privacy",
        rules=[*_MEAN, _NO_EPSILON])]
    epsilon: Annotated[float | None, Option(
        "or find the noise that spends this in all", positive, rules=_MEAN)]
    delta: Annotated[float | None, Option(
        "the δ of ε", values.open_fraction, default=DELTA, rules=_PRIVATE)]
    privacy: Annotated[str | None, Option(
        "noise from the server, the clients, or DP-FTRL", str,
        choices=["central", "distributed", "correlated"], default="central",
        rules=[*_PRIVATE,
               _provable(lambda o: o.privacy != "distributed", "{} distributed"),
               _for_rows(lambda o: o.privacy in (None, "central"),
                         "any {} but central")])]
    # `job.py` settles it, since the public rows that are drawn depend on it.
    privacy_unit: Annotated[str | None, Option(
        "whom ε protects (default: client if the data names "
        f"{FEWEST_PROTECTED_CLIENTS} or more, else row)", str.lower,
        choices=["row", "client"], rules=_PRIVATE, in_older_runs="client")]
    row_rate: Annotated[float | None, Option(
        "each row's chance to be in a round", values.chance, "Q",
        default=0.2, rules=[*_PRIVATE, _ROWS])]

    @property
    def is_private(self) -> bool:
        """Whether the run has an ε."""
        return bool(self.noise_multiplier or self.epsilon)

    @property
    def protects_rows(self) -> bool:
        """Whether it is DP-SGD, whose ε protects a row, and not FedAvg."""
        return self.privacy_unit == "row"

    @property
    def is_correlated(self) -> bool:
        """Whether the noise is correlated across rounds, as in DP-FTRL."""
        return self.privacy == "correlated"

    @property
    def is_verified(self) -> bool:
        """Whether servers check each upload, by its proof or in the clear."""
        return bool(self.protocol == "verified" or self.verify)
# fmt: on
