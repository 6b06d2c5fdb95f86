"""Reads a run's ``model.keras``, whichever release wrote it.

The file is Keras's own ZIP archive: the layers' settings as JSON, and their weights in
an HDF5 file. A weight is filed under the path of attributes by which Keras first
reached its layer. Keras 2.14, which early releases used, walked those attributes in
alphabetical order. tf-keras walks them backwards and skips one more, so it looks for
the weights of such a file in the wrong places. For those, this repeats the old walk.
"""

from __future__ import annotations

import io
import json
import os
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.bridge import keras_versions
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import MODEL

if TYPE_CHECKING:
    import tf_keras

_OLD_VERSION = "2.14."
_WALKED_THEN = "_layer_checkpoint_dependencies"


def load_model(
    folder: str | os.PathLike[str],
    *,
    custom_objects: Mapping[str, object] | None = None,
    keras_model_fn: Callable[[], tf_keras.Model] | None = None,
) -> tf_keras.Model:
    """Return the final Keras model of a run, stored by this or any earlier release.

    No code from the file is run.

    Args:
        folder: The run's folder, or its ``model.keras``.
        custom_objects: Your own layer classes and functions, by name.
        keras_model_fn: Builds the model, so that only its weights are read. A model
            with a ``Lambda`` layer needs this.

    Returns:
        A ``tf_keras`` model. If it was trained on a table, it takes the rows that
        `data.Preprocessing` gives.

    Raises:
        InputError: There is no model, the file is damaged, or the model has a layer
            that the file cannot describe.

    Example:
        >>> import tff_secagg as sa
        >>> result = sa.train(rounds=1, out="digits", quiet=True)
        >>> sa.load_model("digits").output_shape
        (None, 10)
    """
    path = Path(folder).expanduser()
    if path.is_dir():
        path /= MODEL
    if not path.is_file():
        raise InputError(
            f"There is no {path}. A run saves its model after its last round, if it "
            "trains a Keras model."
        )
    keras_versions.refuse_keras_3_classes((custom_objects or {}).values())
    model = None
    if keras_model_fn is not None:
        model = keras_model_fn()
        keras_versions.refuse_keras_3(model)
    try:
        with zipfile.ZipFile(path) as archive:
            if model is None:
                model = _described_in(archive, custom_objects)
            _read_weights(archive, model)
    except (zipfile.BadZipFile, json.JSONDecodeError, KeyError, OSError) as error:
        raise InputError(f"{path} is damaged, or is no Keras model: {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot rebuild the model in {path}. Name layers of your own in "
            "custom_objects, or pass the function that built it as keras_model_fn. "
            f"Keras said: {str(error)[:300]}"
        ) from error
    return model


def check_saves(model: tf_keras.Model) -> None:
    """Raise now what saving the model would raise after the last round."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model.save(os.path.join(scratch, MODEL))
    except (NotImplementedError, TypeError, ValueError) as error:
        said = " ".join(str(error).split())[:400]
        raise InputError(
            "The model could not be saved after training. Give each layer of your own "
            f"a get_config. Keras said: {said}"
        ) from error


def remove_dates(path: Path) -> None:
    """Take the time of saving out of a model's file.

    From such times one could tell how long a run took, and so how much data it had.
    """
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    metadata = json.loads(members["metadata.json"])
    metadata.pop("date_saved", None)
    members["metadata.json"] = json.dumps(metadata).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # Dated 1980.


def _described_in(
    archive: zipfile.ZipFile, custom_objects: Mapping[str, object] | None
) -> tf_keras.Model:
    from tf_keras.src.saving import serialization_lib

    config = json.loads(archive.read("config.json"))
    with serialization_lib.ObjectSharingScope():
        return serialization_lib.deserialize_keras_object(
            config, dict(custom_objects or {}), safe_mode=True
        )


def _read_weights(archive: zipfile.ZipFile, model: tf_keras.Model) -> None:
    from tf_keras.src.saving import saving_lib

    version = json.loads(archive.read("metadata.json"))["keras_version"]
    weights = saving_lib.H5IOStore(io.BytesIO(archive.read("model.weights.h5")))
    assets = saving_lib.DiskIOStore("assets", archive, mode="r")  # Vocabularies.
    try:
        if version.startswith(_OLD_VERSION):
            for place, layer in _as_walked_then(model, "", set()):
                layer.load_own_variables(weights.get(place))
                if hasattr(layer, "load_assets"):
                    layer.load_assets(assets.get(place))
        else:
            saving_lib._load_state(model, weights, assets, "", visited_trackables=set())
    finally:
        weights.close()
        assets.close()


def _as_walked_then(
    layer: tf_keras.layers.Layer, place: str, seen: set[int]
) -> Iterator[tuple[str, tf_keras.layers.Layer]]:
    """Yield a layer and all inside it, each with its place in a file of Keras 2.14."""
    from tf_keras.layers import Layer
    from tf_keras.src.saving import saving_lib
    from tf_keras.src.utils.generic_utils import to_snake_case

    seen.add(id(layer))
    yield place, layer
    attributes = dict(saving_lib._walk_trackable(layer))
    attributes[_WALKED_THEN] = getattr(layer, _WALKED_THEN, None)
    for attribute, value in sorted(attributes.items()):
        inner = f"{place}/{attribute}".lstrip("/")
        if isinstance(value, Layer) and id(value) not in seen:
            yield from _as_walked_then(value, inner, seen)
        if isinstance(value, dict):
            value = list(value.values())
        if not isinstance(value, list | tuple | set):
            continue
        # The items of a list are named by class: dense, dense_1, dense_2 and so on.
        counts = Counter[str]()
        for item in value:
            if isinstance(item, Layer) and id(item) not in seen:
                kind = to_snake_case(type(item).__name__)
                name = f"{kind}_{counts[kind]}" if counts[kind] else kind
                counts[kind] += 1
                yield from _as_walked_then(item, f"{inner}/{name}", seen)
