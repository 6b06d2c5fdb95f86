"""`load_model`, on files of today's Keras and of Keras 2.14."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tf_keras as keras

import tff_secagg as sa

# Embedding, recurrent, attention, normalising and nested layers, and a `Gain`.
OLD = Path(__file__).parent / "fixtures" / "many-layers"
X = np.arange(8, dtype=np.float32).reshape(2, 4) / 2
AS_IT_GAVE = [[-0.6798151], [-0.4848567]]


class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight("gain", shape[-1:], initializer="ones")

    def call(self, x):
        return x * self.gain


def test_an_old_model_of_many_layers_gives_its_outputs_and_saves_again(tmp_path):
    model = sa.load_model(OLD, custom_objects={"Gain": Gain})
    np.testing.assert_allclose(model(X), AS_IT_GAVE, rtol=1e-5)
    model.save(str(tmp_path / "model.keras"))
    again = sa.load_model(tmp_path / "model.keras", custom_objects={"Gain": Gain})
    np.testing.assert_allclose(again(X), AS_IT_GAVE, rtol=1e-5)


def test_weights_alone_go_into_a_model_that_the_user_builds():
    outline = sa.load_model(OLD, custom_objects={"Gain": Gain})
    with keras.utils.custom_object_scope({"Gain": Gain}):
        fresh = keras.models.clone_model(outline)
    assert not np.allclose(fresh(X), AS_IT_GAVE)
    model = sa.load_model(OLD, keras_model_fn=lambda: fresh)
    np.testing.assert_allclose(model(X), AS_IT_GAVE, rtol=1e-5)


def test_code_in_a_file_is_never_run(tmp_path):
    def build():
        doubled = keras.layers.Lambda(lambda x: 2 * x)
        return keras.Sequential([keras.Input([4]), keras.layers.Dense(1), doubled])

    (saved := build()).save(str(tmp_path / "model.keras"))
    with pytest.raises(sa.InputError, match="keras_model_fn"):
        sa.load_model(tmp_path)
    assert (sa.load_model(tmp_path, keras_model_fn=build)(X) == saved(X)).numpy().all()


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(sa.InputError, match=r"There is no .*model.keras"):
        sa.load_model(tmp_path)
    with pytest.raises(sa.InputError, match=r"custom_objects.*Gain"):
        sa.load_model(OLD)
    path = Path(shutil.copy(OLD / "model.keras", tmp_path))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(sa.InputError, match="is damaged"):
        sa.load_model(tmp_path)
