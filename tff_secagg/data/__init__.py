"""Load examples, and deal them out to clients by row or to owners by column.

TensorFlow is imported only when a partition or a ``tf.data.Dataset`` is made.
"""

from tff_secagg.data.batches import Batches
from tff_secagg.data.examples import Examples, held_out_split
from tff_secagg.data.loaders import load, load_digits
from tff_secagg.data.partitions import (
    partition_by_client,
    partition_dirichlet,
    partition_iid,
    partition_shards,
)
from tff_secagg.data.vertical import vertical_split

__all__ = [
    "Batches",
    "Examples",
    "held_out_split",
    "load",
    "load_digits",
    "partition_by_client",
    "partition_dirichlet",
    "partition_iid",
    "partition_shards",
    "vertical_split",
]
