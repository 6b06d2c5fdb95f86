"""Rewrites ``ReduceDataset``, TFF's default training loop, as an ordinary loop.

That op instantiates and optimises its body again on every run, which costs several
times more than training a small model. A ``While`` loop is compiled once, with the
function that holds it. So each reduction becomes a call of this function:

    def loop(dataset, state, captures):
        reader = open(dataset)
        while reader.has_more():
            state = step(state, reader.next(), captures)
        return state

``step`` is the reduction's own function, and ``captures`` are the tensors that it
closes over. There are two readers: `_iterating` suits any dataset, and `_slicing` reads
the `SlicedBatches` of `pipelines/`. All of this is written as protos, node by node.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from tff_secagg.executor import protos
from tff_secagg.executor.pipelines.maps import MapChain
from tff_secagg.executor.protos import INT64, RESOURCE, VARIANT, make_node

# An iterator would start a tuning thread, anew for each client. tf.data's rewrites must
# stay, as in ReduceDataset: fusing a shuffle with a repeat changes its later orders.
_UNTUNED = Options(autotune_options={"enabled": False}).SerializeToString()
_ANY_SHAPE = TensorShapeProto(unknown_rank=True)
_INT64 = {"type": INT64}


class _Fragment(NamedTuple):
    """Some nodes for a function's body, and references to the values that they give."""

    nodes: list[NodeDef]
    results: list[str]


class _Reader(NamedTuple):
    """How a loop gets its elements from the parameter ``dataset``.

    Attributes:
        carried: The names and dtypes of the reader's loop variables.
        opening: Runs before the loop, and gives those variables' first values.
        condition: Gives whether there is another element.
        reading: Runs in the body, and gives the element's components. It must have a
            node called "next", which moves the reader on.
        onward: The next value of each loop variable.
    """

    carried: dict[str, int]
    opening: _Fragment
    condition: _Fragment
    reading: _Fragment
    onward: list[str]


def lower_reductions(
    functions: dict[str, FunctionDef], sliced: bool, maps: MapChain | None
) -> None:
    """Rewrite every reduction in ``functions``, adding the functions that it needs.

    With ``sliced``, each dataset is given as an optional that holds the parts of its
    `SlicedBatches`, and has these ``maps``.
    """
    for function in list(functions.values()):
        reductions = [node for node in function.node_def if node.op == "ReduceDataset"]
        for node in reductions:
            step = functions[node.attr["f"].func.name]
            name = f"{function.signature.name}_loop_{len(functions)}"
            added = _loop(name, node, step, sliced, maps)
            functions.update({new.signature.name: new for new in added})
            node.CopyFrom(protos.call_node(node.name, added[0], list(node.input)))
            _rename_outputs(
                function, f"{node.name}:components:", f"{node.name}:output:"
            )


def _rename_outputs(function: FunctionDef, old: str, new: str) -> None:
    """Change the references that start with ``old`` to start with ``new``."""

    def renamed(source: str) -> str:
        return new + source.removeprefix(old) if source.startswith(old) else source

    for node in function.node_def:
        node.input[:] = map(renamed, list(node.input))
    function.ret.update({key: renamed(source) for key, source in function.ret.items()})


def _loop(
    name: str,
    reduction: NodeDef,
    step: FunctionDef,
    sliced: bool,
    maps: MapChain | None,
) -> list[FunctionDef]:
    """Return the function that stands in for ``reduction``, and all that it adds."""
    state = _numbered("state", reduction.attr["Tstate"].list.type)
    captures = _numbered("capture", reduction.attr["Targuments"].list.type)
    step_types = [arg.type for arg in step.signature.input_arg]
    element_types = step_types[len(state) : len(step_types) - len(captures)]
    mapping = maps.library(f"{name}_maps") if maps else []
    if maps:
        reader = _mapping(mapping[0], maps.components)
    elif sliced:
        reader = _slicing(element_types, [])
    else:
        reader = _iterating(element_types, [*state, *captures])
    carried = {**reader.carried, **state, **captures}

    nodes, (more,) = reader.condition
    condition = protos.make_function(
        f"{name}_condition", carried, nodes, [(more, protos.BOOL)]
    )

    nodes, element = reader.reading
    stepped = [f"step:output:{at}" for at in range(len(state))]
    body = protos.make_function(
        f"{name}_body",
        carried,
        [*nodes, protos.call_node("step", step, [*state, *element, *captures])],
        list(zip([*reader.onward, *stepped, *captures], carried.values(), strict=True)),
        effects=["step", "next"],
    )

    # Without these, TensorFlow assumes that the state keeps the shape it starts with.
    shapes = [
        *[_ANY_SHAPE] * len(reader.carried),
        *reduction.attr["output_shapes"].list.shape,
        *[_ANY_SHAPE] * len(captures),
    ]
    nodes, first = reader.opening
    repeat = make_node(
        "loop",
        "While",
        [*first, *state, *captures],
        T=protos.type_list(carried.values()),
        cond={"func": {"name": condition.signature.name}},
        body={"func": {"name": body.signature.name}},
        output_shapes={"list": {"shape": shapes}},
        parallel_iterations={"i": 1},
    )
    results = enumerate(state.values(), start=len(reader.carried))
    loop = protos.make_function(
        name,
        {"dataset": VARIANT, **state, **captures},
        [*nodes, repeat],
        [(f"loop:output:{at}", dtype) for at, dtype in results],
        effects=["loop"],
    )
    return [loop, condition, body, *mapping]


def _iterating(dtypes: list[int], inputs: list[str]) -> _Reader:
    """Read a dataset through an iterator, one element ahead.

    A shuffle deals its orders out to iterators as they start. So this one waits for the
    loop's other ``inputs``, as the reduction would.
    """
    after = [f"^{name}" for name in inputs]
    elements, iterator = _signature(dtypes), "open:handle:0"
    options = {"s": _UNTUNED}
    get_next = "IteratorGetNextAsOptional"
    opening = [
        make_node(
            "untuned",
            "OptionsDataset",
            ["dataset"],
            serialized_options=options,
            **elements,
        ),
        make_node("open", "AnonymousIteratorV3", **elements),
        make_node("start", "MakeIterator", ["untuned:handle:0", iterator, *after]),
        make_node("first", get_next, [iterator, "^start"], **elements),
    ]
    reading = [
        make_node("element", "OptionalGetValue", ["ahead"], **elements),
        make_node("next", get_next, ["iterator", "^step"], **elements),
    ]
    return _Reader(
        {"ahead": VARIANT, "iterator": RESOURCE},
        _Fragment(opening, ["first:optional:0", iterator]),
        _Fragment(
            [make_node("more", "OptionalHasValue", ["ahead"])], ["more:has_value:0"]
        ),
        _Fragment(reading, [f"element:components:{at}" for at in range(len(dtypes))]),
        ["next:optional:0", "iterator"],
    )


def _mapping(function: FunctionDef, components: int) -> _Reader:
    """Slice, and pass each batch through a function, with its constants."""
    dtypes = [arg.type for arg in function.signature.input_arg]
    reader = _slicing(dtypes[:components], dtypes[components:])
    nodes, batch = reader.reading
    constants = _numbered("constant", dtypes[components:])
    call = protos.call_node("mapped", function, [*batch, *constants])
    results = [
        f"mapped:output:{at}" for at in range(len(function.signature.output_arg))
    ]
    return reader._replace(reading=_Fragment([*nodes, call], results))


def _slicing(dtypes: list[int], constants: list[int]) -> _Reader:
    """Gather each batch from whole tensors, whose number of rows is not compiled in."""
    whole = {"bounds": INT64, "rows": INT64, **_numbered("whole", dtypes)}
    whole.update(_numbered("constant", constants))
    opening = [
        make_node(
            "parts", "OptionalGetValue", ["dataset"], **_signature([*whole.values()])
        ),
        protos.constant("zero", 0, tf.int64),
    ]
    # `bounds` has two numbers for each batch.
    more = [
        make_node("size", "Size", ["bounds"], T=_INT64, out_type=_INT64),
        make_node("twice", "AddV2", ["index", "index"], T=_INT64),
        make_node("more", "Less", ["twice:z:0", "size:output:0"], T=_INT64),
    ]
    one = protos.constant("one", 1, tf.int64)
    reading = [
        one,
        protos.constant("stride", [1], tf.int64),
        protos.constant("axis", 0, tf.int32),
        make_node("next", "AddV2", ["index", "one:output:0"], T=_INT64),
        make_node(
            "pair", "Gather", ["bounds", "index"], Tparams=_INT64, Tindices=_INT64
        ),
        make_node(
            "ends",
            "Split",
            ["axis:output:0", "pair:output:0"],
            T=_INT64,
            num_split={"i": 2},
        ),
    ]
    span = ["ends:output:0", "ends:output:1", "stride:output:0"]
    reading.append(
        make_node("chosen", "StridedSlice", ["rows", *span], T=_INT64, Index=_INT64)
    )
    reading += [
        make_node(
            f"batch_{at}",
            "Gather",
            [f"whole_{at}", "chosen:output:0"],
            Tparams={"type": dtype},
            Tindices=_INT64,
        )
        for at, dtype in enumerate(dtypes)
    ]
    parts = [f"parts:components:{at}" for at in range(len(whole))]
    return _Reader(
        {"index": INT64, **whole},
        _Fragment(opening, ["zero:output:0", *parts]),
        _Fragment(more, ["more:z:0"]),
        _Fragment(reading, [f"batch_{at}:output:0" for at in range(len(dtypes))]),
        ["next:z:0", *whole],
    )


def _signature(dtypes: list[int]) -> dict[str, protos.Attribute]:
    return {
        "output_types": protos.type_list(dtypes),
        "output_shapes": {"list": {"shape": [_ANY_SHAPE] * len(dtypes)}},
    }


def _numbered(prefix: str, dtypes: Iterable[int]) -> dict[str, int]:
    return {f"{prefix}_{at}": dtype for at, dtype in enumerate(dtypes)}
