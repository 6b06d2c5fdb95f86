"""`train`: from data to a stored model in one call."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.bridge.requirement import require_tff
from tff_secagg.data.checks import LeftOutWarning
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.sweeps import is_in_sweep
from tff_secagg.training.job import prepare
from tff_secagg.training.options.keywords import given_in, in_terms_of_keywords
from tff_secagg.training.run import run

if TYPE_CHECKING:
    from tff_secagg.data.sources import Source
    from tff_secagg.experiments.result import ExperimentResult


def train(data: Source | None = None, **options: object) -> ExperimentResult:
    """Train a Keras model over secure sums, score it, and store the run.

    This is what ``tff-secagg train`` does. It prints what it read and a summary, and
    it can be handed to `sweep` as it is, or with ``functools.partial``.

    Args:
        data: Whatever `data.load` takes: a path, a DataFrame, a pair ``(x, y)``, or
            sites, as a folder, a list or a mapping from their names. Each site is a
            client. By default it is scikit-learn's handwritten digits.
        **options: The command's flags, with ``_`` for ``-``: ``label="outcome"``,
            ``rounds=20``, ``protocol="pairwise"``, ``baselines=True``. None stands for
            the default. ``model`` may also be a Keras model, whose weights training
            starts from, or a function that builds one. ``public`` may be any data,
            ``class_weights`` a mapping, and ``server_optimizer`` one of TFF's.
            ``quiet=True`` prints nothing, and is the default in a sweep.

    Returns:
        The history with its scores, the model, the run's ``folder`` and any ε.

    Raises:
        InputError: The data, the model or an option cannot be used.

    Example:
        >>> import pandas as pd, tff_secagg as sa
        >>> visits = pd.DataFrame({"fever": [37, 40] * 20, "ill": ["no", "yes"] * 20})
        >>> sites = {"north": visits, "south": visits, "west": visits}
        >>> result = sa.train(sites, label="ill", rounds=5, out="fever", quiet=True)
        >>> print(result.history["test_accuracy@north"].iloc[-1])
        1.0
    """
    out = options.get("out")
    in_sweep = isinstance(out, str | os.PathLike) and is_in_sweep(Path(out))
    given = given_in({"quiet": in_sweep, **options, "data": data})

    def say(text: str) -> None:
        if not given.get("quiet"):
            print(in_terms_of_keywords(text), flush=True)

    try:
        with warnings.catch_warnings():
            if not given.get("quiet"):
                warnings.simplefilter("ignore", LeftOutWarning)  # It is printed.
            job = prepare(given, say)
        require_tff()
        return run(job, say)
    except InputError as error:
        error.args = (in_terms_of_keywords(str(error)),)
        raise
