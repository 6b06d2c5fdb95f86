"""The privacy statement: what a run's ε means."""

from __future__ import annotations

import dataclasses
import math
import textwrap

from tff_secagg.accounting.costs import Correlated, Costs, Event, SampledRows, Skellam
from tff_secagg.accounting.ledger import Ledger

_LABEL_WIDTH = 19
_ADJACENCY = (
    "a client's data against none: in every round it sends zeros, and does not vote "
    "on a threshold. Between two versions of its data, the sensitivity is twice as "
    "large"
)
_ONE_ROW = "one row. A person with several rows has less protection"
_ROW_ADJACENCY = "a client's data with the row against the same data without it"


@dataclasses.dataclass(frozen=True)
class PrivacyStatement:
    """What the ε of a run promises. It prints as a few lines.

    It is the ``privacy`` of a private run's result, and is stored in ``privacy.json``.

    Attributes:
        epsilon: For all that the run returned, or stored outside ``secret/``.
        delta: Its δ.
        unit: Whose data is protected.
        adjacency: Which two inputs an observer cannot tell apart.
        adversary: Who that observer may be.
        sampling: Whether ε claims amplification.
        accountant: How ε was computed.
        public: What is not protected.
        uncovered: The releases without noise that were allowed. Any makes ε infinite.
        covered_epsilon: ε if nobody saw those, or anything that they reach.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> process = sa.private_mean(5.0, 4, clip=1.0).create(np.float32)
        >>> result = sa.run_experiment(process, [0.5] * 4, 3, progress=False)
        >>> round(result.privacy.epsilon, 2), result.privacy.unit
        (1.33, 'one client, with all its data')
    """

    epsilon: float
    delta: float
    unit: str
    adjacency: str
    adversary: str
    sampling: str
    accountant: str
    public: str
    uncovered: tuple[str, ...]
    covered_epsilon: float

    def __str__(self) -> str:
        lines = {
            "Privacy": f"ε = {self.epsilon:.4g} at δ = {self.delta:g}, for all that is "
            "returned, or stored outside secret/",
            "Protected": self.unit,
            "Adjacency": self.adjacency,
            "Adversary": self.adversary,
            "Sampling": self.sampling,
            "Accountant": self.accountant,
            "Public": self.public,
        }
        if self.uncovered:
            lines["Not covered"] = "; ".join(self.uncovered)
            lines["Covered part"] = f"ε = {self.covered_epsilon:.4g}"
        return "\n".join(_wrapped(label, text) for label, text in lines.items())


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a statement says beside the ledger.

    Attributes:
        unit: What a client stands for.
        public: What the user declared public.
        sampling_rate: Each client's chance to be in a round, claimed or not.
        in_python: The parts of the run that may read data unseen: its ``evaluate``, and
            a ``next`` that is written in Python.
        attacked: Whether some clients attack.
        hides_uploads: Whether the protocol keeps single uploads from the server.
    """

    unit: str
    public: str | None
    sampling_rate: float | None
    in_python: tuple[str, ...]
    attacked: bool
    hides_uploads: bool


def statement_of(ledger: Ledger, scope: Scope, planned: Costs) -> PrivacyStatement:
    """Describe a ledger. ``planned`` is the noise of rounds that have yet to run."""
    costs = (*planned, *ledger.costs)
    kinds = {type(cost) for cost in costs}
    unit, adjacency = scope.unit, _ADJACENCY
    sampling = _sampling(ledger, kinds, scope)
    public = ["the settings", "the number of clients"]
    if rates := [cost.rate for cost in costs if isinstance(cost, SampledRows)]:
        unit, adjacency = _ONE_ROW, _ROW_ADJACENCY
        sampling = (
            f"amplified: each row is in each round with chance {max(rates):g}, and "
            "only its client knows when"
        )
        public[-1] = "which clients there are"
    if scope.attacked:
        unit += ", unless it is an attacker"
    unseen = list(scope.in_python)
    if scope.public and "evaluate" in unseen:  # The user has said what that reads.
        unseen.remove("evaluate")
    if unseen:
        readers = " or ".join(unseen)
        public.insert(0, f"whatever {readers} reads outside a federated computation")
    if scope.public:
        public.insert(0, scope.public)
    return PrivacyStatement(
        epsilon=ledger.epsilon,
        delta=float(ledger.delta),
        unit=unit,
        adjacency=adjacency,
        adversary=_adversary(kinds, scope),
        sampling=sampling,
        accountant=_accountant(ledger, kinds),
        public="; ".join(public),
        uncovered=ledger.uncovered,
        covered_epsilon=ledger.covered_epsilon,
    )


def as_json(statement: PrivacyStatement) -> dict[str, object]:
    """Return its fields. JSON has no infinity, so that becomes text."""
    fields = dataclasses.asdict(statement)
    return fields | {name: "inf" for name in fields if fields[name] == math.inf}


def _adversary(kinds: set[type], scope: Scope) -> str:
    if not scope.hides_uploads:
        return "anyone but the server, which sees each client's update"
    if kinds == {Skellam}:
        return "the server too, as far as the protocol hides single uploads"
    if SampledRows in kinds:
        return "anyone but the row's own client, and the server, which sees exact sums"
    return "anyone but the server, which sees the exact sums"


def _sampling(ledger: Ledger, kinds: set[type], scope: Scope) -> str:
    if ledger.is_amplified:
        return (
            f"amplified: each client joins each round with chance "
            f"{scope.sampling_rate:g}, and the cohorts and their sizes are secret"
        )
    if Correlated in kinds:
        return "none: clients take turns, so that their rounds lie apart"
    if ledger.max_participations is not None:
        return (
            f"none claimed: a client is in at most {ledger.max_participations} rounds, "
            "and ε also counts any that were lost to a kill or an abort"
        )
    if scope.sampling_rate in (None, 1):
        return "none claimed: a client may be in every round"
    if Skellam in kinds:
        return "none claimed, since the server knows each cohort"
    return "none claimed, since a next written in Python can see its cohort's size"


def _accountant(ledger: Ledger, kinds: set[type]) -> str:
    if kinds & {Skellam, Event}:
        return "Rényi bounds"
    if ledger.is_amplified or SampledRows in kinds:
        return "the lesser of privacy-loss distributions and Rényi bounds"
    if Correlated in kinds:
        return "exact, with the whole run as one Gaussian mechanism"
    return "exact composition of Gaussian mechanisms"


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        width=88,
        initial_indent=f"{label}:".ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
    )
