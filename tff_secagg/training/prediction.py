"""`predict`: applies the model of a run of `train` to new rows."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array
from tff_secagg.data.preprocessing import Preprocessing
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Source
from tff_secagg.data.unlabelled import load_features
from tff_secagg.errors import InputError
from tff_secagg.experiments.result import ExperimentResult
from tff_secagg.experiments.store.manifest import (
    MANIFEST,
    PREPROCESSING,
    Manifest,
    read_manifest,
)
from tff_secagg.experiments.store.models import load_model
from tff_secagg.experiments.store.upgrades import EARLIER_READING

if TYPE_CHECKING:
    import tensorflow as tf

_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")


def predict(
    folder: str | os.PathLike[str] | ExperimentResult,
    data: Source | Array,
    *,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    custom_objects: Mapping[str, object] | None = None,
) -> pd.DataFrame:
    """Apply the model that `train` stored to new rows, which need no labels.

    A table's columns are matched by name, and are filled, encoded and scaled as the
    training rows were.

    Args:
        folder: The run's folder, or what `train` returned.
        data: Whatever `train` takes, or an array of features.
        header: As for `data.load`. If the run's files had none, these have none.
        separator: As for `data.load`.
        decimal: As for `data.load`.
        encoding: As for `data.load`. A file that is not Unicode has the run's.
        custom_objects: Your own layer classes, as for `load_model`.

    Returns:
        A row for each row of the data, or for each step of a sequence. It has the
        ``prediction``, and unless that is a number, ``probability_<class>`` for each
        class. Classes that are all whole numbers, or truth values, come back as such.
        A DataFrame keeps its index, and sites' rows are indexed by site.

    Raises:
        InputError: The folder holds no finished run of `train`, or the data does not
            suit its model.

    Example:
        >>> import pandas as pd, tff_secagg as sa
        >>> visits = pd.DataFrame({"fever": [37, 40] * 50, "ill": ["no", "yes"] * 50})
        >>> result = sa.train(visits, label="ill", rounds=5, out="visits", quiet=True)
        >>> found = sa.predict("visits", pd.DataFrame({"fever": [36.8, 40.1]}))
        >>> list(found.columns), list(found.prediction)
        (['prediction', 'probability_no', 'probability_yes'], ['no', 'yes'])
    """
    model = None
    if isinstance(folder, ExperimentResult):
        if folder.folder is None:
            raise InputError("This result has no folder, so it is not one of train's.")
        model, folder = folder.model, folder.folder
    if not isinstance(folder, str | os.PathLike):
        raise InputError(
            f"predict takes the run's folder first, not a {type(folder).__name__}."
        )
    path = Path(folder).expanduser()
    stored = _manifest(path)
    preprocessing = _preprocessing(path, stored)
    reading = Reading(
        header=header, separator=separator, decimal=decimal, encoding=encoding
    )
    x, index = load_features(data, preprocessing, _as_in_run(reading, stored, data))
    if model is None:
        model = load_model(path, custom_objects=custom_objects)
    return _predictions(model, x, index, stored)


def _manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is not the folder of a run: it has no {MANIFEST}.")
    stored = read_manifest(path / MANIFEST)
    if "classes" not in stored.notes:
        raise InputError(
            f"{path} is not a run of train, so its input and classes are not known. "
            "load_model returns its model."
        )
    return stored


def _preprocessing(path: Path, stored: Manifest) -> Preprocessing | None:
    if PREPROCESSING not in stored.files:
        return None
    if (path / PREPROCESSING).exists():
        return Preprocessing.read(path / PREPROCESSING)
    if EARLIER_READING in stored.notes:  # Such a run's list of files is a guess.
        return None
    raise InputError(
        f"{path} lacks its {PREPROCESSING}. Resume the run, which writes it again."
    )


def _as_in_run(reading: Reading, stored: Manifest, data: object) -> Reading:
    """Take up what the run was told about its data, and no file can show."""
    sites = list(data.values()) if isinstance(data, Mapping) else data
    first = sites[0] if isinstance(sites, list) and sites else sites
    is_file = isinstance(first, str | os.PathLike)
    if is_file and reading.header is None and stored.notes.get("header") is False:
        reading = dataclasses.replace(reading, header=False)
    return dataclasses.replace(
        reading,
        missing=stored.settings.get("missing", ()),
        code_page=stored.notes.get("encoding"),
    )


def _predictions(
    model: tf.keras.Model, x: Array, index: pd.Index, stored: Manifest
) -> pd.DataFrame:
    from tff_secagg.bridge.process_wide import keras_back_to_eager
    from tff_secagg.training.models.objective import objective_of, outputs_of

    classes = stored.notes["classes"]
    keras_back_to_eager()
    x = _as_input(model, x)
    outputs = np.concatenate([part for _, part in outputs_of(model, x)])
    if np.isnan(outputs).any():
        row = index[np.isnan(outputs).reshape(len(x), -1).any(1)][0]
        raise InputError(f"The model gives NaN, first for the row at {row}.")
    if not classes:
        return pd.DataFrame({"prediction": outputs.ravel()}, index)
    probabilities = objective_of(model, x[:32], stored).probabilities(outputs)
    # A model may have more outputs than there are classes.
    probabilities = probabilities[..., : len(classes)]
    if probabilities.ndim == 3:
        steps = probabilities.shape[1]
        levels = index.repeat(steps).to_frame(index=False)
        levels["step"] = np.tile(np.arange(steps), len(x))
        index = pd.MultiIndex.from_frame(levels, names=[*index.names, "step"])
        probabilities = probabilities.reshape(-1, len(classes))
    columns = [f"probability_{name}" for name in classes]
    table = pd.DataFrame(probabilities, index, columns)
    table.insert(0, "prediction", _labels(classes)[probabilities.argmax(1)])
    return table


def _as_input(model: tf.keras.Model, x: Array) -> Array:
    from tff_secagg.training.models.predictor import starts_with_embedding

    if starts_with_embedding(model) and (x % 1).any():
        ids = np.rint(x * 255)  # Undo the division that took bytes for pixels.
        if not np.allclose(ids / 255, x):
            raise InputError("The model takes whole numbers, but these have fractions.")
        x = ids
    shape = tuple(model.inputs[0].shape[1:]) if model.inputs else (None,)
    if None in shape:
        return x
    if math.prod(shape) != math.prod(x.shape[1:]):
        raise InputError(
            f"The model takes examples of shape {shape}, but the data's have shape "
            f"{x.shape[1:]}."
        )
    return x.reshape(-1, *shape)


def _labels(classes: Sequence[str]) -> Array:
    """Return the classes in the type that a DataFrame of the labels would have."""
    if all(map(_WHOLE_NUMBER.fullmatch, classes)):
        return np.array(list(map(int, classes)))
    if set(classes) <= {"False", "True"}:
        return np.array([name == "True" for name in classes])
    return np.array(classes, object)
