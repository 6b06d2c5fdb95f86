"""The one table of the flags of ``tff-secagg train``. A new flag is one entry."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from collections.abc import Callable

from tff_secagg.cli.train import flag
from tff_secagg.cli.train.flag import Flag, Rule, count, positive
from tff_secagg.protocols.catalogue import PROTOCOLS
from tff_secagg.support import limits

DELTA = 1e-5


def protocol_defaults(name: str | None) -> dict[str, object]:
    """Return the settings that a protocol takes, each with its default."""
    fields = dataclasses.fields(PROTOCOLS[name]) if name else ()  # type: ignore[arg-type]
    return {field.name: field.default for field in fields if field.init}


def _protocol_with(*settings: str) -> Rule:
    names = [n for n in PROTOCOLS if set(settings) <= set(protocol_defaults(n))]
    refusal = f"{{}} goes with --protocol {' or '.join(names)}."
    return Rule(lambda a: a.protocol in names, refusal)


def _private(args: Namespace) -> bool:
    return bool(args.noise_multiplier or args.epsilon)


def _correlated(args: Namespace) -> bool:
    return bool(args.privacy == "correlated")


def verified(args: Namespace) -> bool:
    """Whether servers check each upload, by its proof or by looking at it."""
    return bool(args.protocol == "verified" or args.verify)


def _provable(holds: Callable[[Namespace], object], what: str = "{}") -> Rule:
    refusal = f"--protocol verified and --verify cannot go with {what}"
    return Rule(
        lambda a: not verified(a) or holds(a), f"{refusal}: no proof covers it."
    )


def _default_clip(args: Namespace) -> object:
    if _correlated(args):
        return 1.0
    return {"quantile": 0.5 if _private(args) or verified(args) else 0.8}


def _default_zero(args: Namespace) -> object:
    return "off" if _private(args) or verified(args) else {"quantile": 0.98}


def _default_learning_rate(args: Namespace) -> float | None:
    if args.vertical:
        return None
    return 0.01 if args.task == "regression" else 0.1


def _default_partition(args: Namespace) -> str:
    if args.rows.train.clients is not None:
        return "client"
    if args.rows.declared and not args.alpha:
        return "iid"  # So that a row's client does not depend on its label.
    return "dirichlet"


def _default_clients(args: Namespace) -> int:
    if args.rows.declared:  # The number of protected rows must not show.
        return 20
    return min(20, len(args.rows.train))


def _default_min_clients(args: Namespace) -> int:
    # Skipping a small cohort would give away its size, which amplification forbids.
    return 0 if args.sampling_rate and _private(args) else min(3, args.vertical or 3)


_HORIZONTAL = Rule(lambda a: not a.vertical, "--vertical cannot go with {}.")
_SECURE = Rule(lambda a: not a.plain, "--plain cannot go with {}.")
_MEAN = (_SECURE, _HORIZONTAL)
_PRIVATE = (*_MEAN, Rule(_private, "{} needs --noise-multiplier or --epsilon."))
_OWN_DATA = Rule(lambda a: a.data, "{} needs --data.")
_NO_PUBLIC_FILE = Rule(lambda a: not a.public, "--public cannot go with {}.")
_OWN_MODEL = Rule(
    lambda a: a.model, "{} goes with --model; the built-in models scale by themselves."
)
_DEALT = Rule(
    lambda a: a.partition != "client",
    "{} cannot go with a partition by the data's own clients. To deal the rows out "
    "anew, add --partition dirichlet, iid or shards.",
)
_DIRICHLET = Rule(
    lambda a: a.partition == "dirichlet", "{} goes with --partition dirichlet."
)
_CLIPPED_IF_PRIVATE = Rule(
    lambda a: not (_private(a) and a.clip == "off"),
    "Privacy needs clipping, so it cannot go with {} off.",
)
_BOUNDED = Rule(
    lambda a: not a.clip == a.zero == "off",
    "{} needs a range to encode: leave --clip or --zero on.",
)
_EXACT = Rule(
    lambda a: not _private(a), "Privacy chooses its own rounding; leave {} out."
)
_FIXED_IF_CORRELATED = Rule(
    lambda a: not (_correlated(a) and isinstance(a.clip, dict)),
    "--privacy correlated needs a fixed {}, not a quantile.",
)
_INDEPENDENT = Rule(
    lambda a: not _correlated(a), "--privacy correlated cannot go with {}."
)
_NO_ZEROING_IF_CORRELATED = Rule(
    lambda a: not _correlated(a) or a.zero in (None, "off"), _INDEPENDENT.refusal
)
_SAMPLED = (
    Rule(lambda a: not a.cohort, "--cohort cannot go with {}."),
    Rule(lambda a: a.privacy in (None, "central"), "{} goes with --privacy central."),
)
_NO_TARGET = Rule(lambda a: not a.epsilon, "--epsilon cannot go with {}.")
_ATTACKED = Rule(lambda a: a.attackers, "{} needs --attackers.")
_WEIGHTED = Rule(lambda a: not _private(a), "A private mean has no weights for {}.")
_CHECKED = Rule(verified, "{} goes with --protocol verified or --verify.")
_NOT_VERTICAL = _provable(lambda a: not a.vertical, "--vertical")

# An entry's first line is what users see, and the rest is how it behaves.
# fmt: off
SECTIONS = {
    "run": [
        Flag("--rounds", "default: 50, or 30 if vertical", count, "N",
             default=lambda a: 30 if a.vertical else 50, kept="note"),
        Flag("--seed", "fixes all but keys and noise (default: 0)", flag.seed, "S",
             default=0),
        Flag("--out", "the run's folder (default: a new one in runs/)", str, "DIR",
             kept=None),
        Flag("--resume", "continue the run in --out", kept=None),
        Flag("--overwrite", "replace the run in --out", kept=None),
        Flag("--evaluate-every", "rounds", count, "N", default=1, kept="note"),
        Flag("--checkpoint-every", "rounds", count, "N", default=1, kept="note"),
        Flag("--tensorboard", "also log to DIR/tensorboard", kept="note"),
        Flag("--scheduler", "run clients on this Dask cluster", str, "ADDRESS",
             kept=None),
        Flag("--quiet", "show no progress bar", kept=None),
    ],
    "data": [
        # The data and the model are compared by their content, so their paths may move.
        Flag("--data", "CSV, NPZ, IDX folder or LEAF (default: digits)", str, "PATH",
             single=True, kept="note"),
        Flag("--label", "the column or array of labels", str, "COLUMN",
             single=True, rules=[_OWN_DATA]),
        Flag("--client", "the one that names each row's client", str, "COLUMN",
             single=True, rules=[_OWN_DATA]),
        Flag("--ignore", "leave it out; repeatable", str, "COLUMN",
             repeatable=True, default=[], rules=[_OWN_DATA]),
        Flag("--categorical", "take its values for categories; repeatable", str,
             "COLUMN", repeatable=True, default=[], rules=[_OWN_DATA], before=[]),
        Flag("--keep", "use it though it looks like an id; repeatable", str, "COLUMN",
             repeatable=True, default=[], rules=[_OWN_DATA], before=[]),
        Flag("--task", "predict a class (the default) or a number", str.lower,
             choices=["classification", "regression"], rules=[_OWN_DATA],
             before="classification"),
        Flag("--header", "the row that names the columns", flag.header, "ROW|none",
             rules=[_OWN_DATA], kept="note"),
        Flag("--separator", "between a table's cells", flag.separator, "CHAR|tab",
             rules=[_OWN_DATA], kept="note"),
        Flag("--encoding", "of the text, such as cp1251", str, "NAME",
             rules=[_OWN_DATA], kept="note"),
        Flag("--decimal", "a table's . or ,", str, "MARK",
             choices=[".", ","], rules=[_OWN_DATA]),
        Flag("--public", "rows to fit the scaling to and to score on", str, "FILE",
             single=True, rules=[_OWN_DATA], kept="note"),
        Flag("--public-share", "or take this share of the clients or rows for that",
             flag.open_fraction, "F", rules=[_OWN_DATA, _NO_PUBLIC_FILE]),
        Flag("--partition", "default: client if the data names any, else dirichlet, or "
             "iid beside public rows", str,
             choices=["dirichlet", "iid", "shards", "client"],
             default=_default_partition,
             rules=[_HORIZONTAL], after_loading=True),
        Flag("--clients", "to deal rows to (default: 20)", count, "N",
             most=limits.CLIENTS, default=_default_clients,
             rules=[_HORIZONTAL, _DEALT], after_loading=True),
        Flag("--alpha", "less gives more label skew", positive,
             default=0.5, rules=[_HORIZONTAL, _DIRICHLET], after_loading=True),
        Flag("--cohort", "clients a round (default: all)", count, "N",
             most=limits.CLIENTS, rules=[_HORIZONTAL]),
        Flag("--sampling-rate", "or each client's chance to be in a round",
             flag.open_fraction, "Q", rules=[_HORIZONTAL, *_SAMPLED]),
        Flag("--vertical", "split features over N owners", count, "N",
             most=limits.OWNERS),
    ],
    "training": [
        Flag("--model", "builds your Keras model", str, "FILE.py|MODULE[:FUNCTION]",
             single=True, rules=[_HORIZONTAL], kept="note"),
        Flag("--standardize", "centre and scale its input first", rules=[_OWN_MODEL]),
        Flag("--epochs", "on a client a round", count, "N",
             most=limits.EPOCHS, default=1, rules=[_HORIZONTAL]),
        Flag("--batch-size", "default: 20, or 128 if vertical", count, "N",
             most=limits.BATCH_SIZE, default=lambda a: None if a.vertical else 20),
        Flag("--learning-rate", "default: 0.1; 0.01 if vertical or regression",
             positive, "R", default=_default_learning_rate),
        Flag("--server-optimizer", "FedAvgM, FedAvg or FedAdam", str,
             choices=["momentum", "sgd", "adam"], default="momentum",
             rules=[_HORIZONTAL]),
        Flag("--server-learning-rate", "default: 1, or 0.01 for adam", positive, "R",
             default=lambda a: 0.01 if a.server_optimizer == "adam" else 1.0,
             rules=[_HORIZONTAL]),
        Flag("--faults", "the first clients multiply their updates by these, such as "
             "nan,1e6", flag.factors, "F,F,...",
             single=True, rules=[_HORIZONTAL]),
        Flag("--plain", "the baseline: no secrecy, clipping or zeroing",
             rules=[_HORIZONTAL]),
    ],
    "protocol": [
        Flag("--protocol", "how sums are hidden (default: additive)", str.lower,
             choices=list(PROTOCOLS),
             default=lambda a: "plaintext" if a.verify else "additive",
             rules=[_SECURE, _NOT_VERTICAL]),
        Flag("--verify", "reject what verified would, in the clear and far quicker",
             rules=[_SECURE, _NOT_VERTICAL, _protocol_with("verify")]),
        Flag("--servers", "default: 2, or 5 for threshold", count, "N",
             most=limits.SERVERS,
             default=lambda a: protocol_defaults(a.protocol)["servers"],
             rules=[_SECURE, _protocol_with("servers")]),
        Flag("--threshold", "servers needed (default: most)", count, "T",
             most=limits.SERVERS, default=lambda a: a.servers // 2 + 1,
             rules=[_SECURE, _protocol_with("servers", "threshold")]),
        Flag("--dropout", "chance that a client vanishes", flag.rate, "RATE",
             default=0.0, rules=[_HORIZONTAL]),
        Flag("--min-clients", "in any sum (default: 3)", count, "N",
             most=limits.CLIENTS, default=_default_min_clients),
        Flag("--network", "time rounds on phones or hospitals, on figures, or both, as "
             "in phones,deadline=20 or uplink=1e6,latency=0.05", str, "SPEC"),
    ],
    "attack": [
        Flag("--attackers", "the share of clients that cheat", flag.fraction, "SHARE",
             rules=_MEAN),
        Flag("--attack-scale", "they multiply their clipped updates by this",
             flag.finite, "F", rules=[_ATTACKED]),
        Flag("--attack-noise", "and add noise of this deviation", positive, "SIGMA",
             rules=[_ATTACKED]),
        Flag("--attack-within-bound", "then resize to just under the clipping norm",
             rules=[_ATTACKED]),
        Flag("--attack-weight", "they claim this many examples", flag.size, "W",
             rules=[_ATTACKED, _WEIGHTED]),
        Flag("--attack-vote", "they tell each quantile this of their norm", str,
             choices=["above", "below"], rules=[_ATTACKED]),
        Flag("--attack-forge", "they send these forged", str,
             choices=["shares", "proof"], rules=[_ATTACKED, _CHECKED]),
    ],
    "aggregation": [
        Flag("--clip-quantile", "clip updates above this quantile of L2 norms "
             "(default: 0.8)", flag.quantile, "Q",
             sets="--clip"),
        Flag("--clip", "or above a fixed norm", flag.norm, "NORM|off",
             default=_default_clip,
             rules=[*_MEAN, _CLIPPED_IF_PRIVATE, _FIXED_IF_CORRELATED,
                    _provable(lambda a: a.clip != "off", "{} off")]),
        Flag("--zero-quantile", "zero updates above this quantile of L∞ norms "
             "(default: 0.98)", flag.quantile, "Q",
             sets="--zero"),
        Flag("--zero", "or above a fixed norm", flag.norm, "NORM|off",
             default=_default_zero,
             rules=[*_MEAN, _NO_ZEROING_IF_CORRELATED,
                    _provable(lambda a: a.zero in (None, "off"))]),
        Flag("--bits", "for each parameter", count, "B",
             rules=[_SECURE, _BOUNDED, _INDEPENDENT, _provable(lambda a: False)]),
        Flag("--rounding", "to those bits", str,
             choices=["nearest", "stochastic"], default="nearest",
             rules=[*_MEAN, _EXACT, _provable(lambda a: a.rounding != "stochastic")]),
    ],
    "differential privacy": [
        Flag("--noise-multiplier", "noise / sensitivity", positive, "Z",
             rules=[*_MEAN, _NO_TARGET]),
        Flag("--epsilon", "or find the noise that spends this in all", positive,
             rules=_MEAN),
        Flag("--delta", "the δ of ε", flag.open_fraction, default=DELTA,
             rules=_PRIVATE),
        Flag("--privacy", "noise from the server, the clients, or DP-FTRL", str,
             choices=["central", "distributed", "correlated"], default="central",
             rules=[*_PRIVATE,
                    _provable(lambda a: a.privacy != "distributed", "{} distributed")]),
    ],
}
# fmt: on
