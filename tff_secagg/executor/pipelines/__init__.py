"""Reads a client's ordinary ``tf.data`` pipeline without running tf.data.

Setting up an iterator, with its threads and its copy of each map function, costs a
small client several times as much as its training. Yet most pipelines only choose rows
of some tensors, cut them into batches, and apply functions without state. So:

- `parsing.py` takes a dataset apart into a `Pipeline`, or names what is in the way.
- `pipeline.py` works out which rows each batch has, with `shuffling.py` for
  TensorFlow's own order.
- `maps.py` keys each map function by its content, so that all clients share one.
- `batches.py` holds the result, which the training loop of `tuned/loops.py` reads.

`deferred.py` spares `run_experiment` the building of the pipeline too, with the check
in `purity.py`. Any other dataset runs in tf.data, which is also the twin of this path.
"""
