"""``privacy.json``: a private run's ledger, and its privacy statement."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import read_json, write_json
from tff_secagg.experiments.store.upgrades import ledger_rounds

if TYPE_CHECKING:
    from tff_secagg.accounting.costs import Costs
    from tff_secagg.accounting.ledger import Ledger

LEDGER = "privacy.json"
_VERSION = 3


def write_ledger(path: Path, ledger: Ledger, statement: Mapping[str, object]) -> None:
    """Write it before a release, not after."""
    from tff_secagg.accounting.costs import to_text

    write_json(
        path,
        _VERSION,
        statement=statement,
        rounds={to_text(costs): count for costs, count in ledger.rounds.items()},
        other_calls={to_text(costs): n for costs, n in ledger.other_calls.items()},
        uncovered=ledger.uncovered,
    )


def read_ledger(path: Path, empty: Ledger, usual: Costs, aborted: int) -> Ledger:
    """Return ``empty`` with the stored entries.

    Args:
        path: The file.
        empty: Gives δ and the amplification.
        usual: What a round costs.
        aborted: How many of the stored rounds aborted.
    """
    from tff_secagg.accounting.costs import from_text, to_text

    damaged = InputError(f"{path} is missing or damaged, so ε cannot be known.")
    if not path.exists():
        raise damaged
    content = read_json(path, _VERSION)

    def counted(entries: object) -> Counter[Costs]:
        if not isinstance(entries, dict):
            raise damaged
        if not all(isinstance(n, int) and n >= 0 for n in entries.values()):
            raise damaged
        try:
            return +Counter({from_text(text): n for text, n in entries.items()})
        except (KeyError, TypeError, ValueError):
            raise damaged from None

    return dataclasses.replace(
        empty,
        rounds=counted(ledger_rounds(content, to_text(usual), aborted)),
        other_calls=counted(content.get("other_calls", {})),
        uncovered=tuple(map(str, content.get("uncovered", ()))),
    )
