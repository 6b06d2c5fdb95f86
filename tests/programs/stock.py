"""TFF's own test runtime, kept from hanging and from leaving its worker behind."""

import concurrent.futures
import contextlib
import platform
import threading

import psutil
import tensorflow_federated as tff

from tests.programs import layouts
from tests.programs.moves import MOVES
from tests.programs.strategies import words

# TFF's C++ worker exists only for x86-64 Linux.
AVAILABLE = platform.machine() == "x86_64" and platform.system() == "Linux"
PATIENCE_SECONDS = 60


def _unsorted(layout, kinds):
    containers = layouts.containers_of(layout)
    return any(kind in kinds and names != sorted(names) for kind, names in containers)


def _move_suits_stock(name, *arguments):
    if name == "call":
        return all(_move_suits_stock(*move) for move in arguments[0])
    if name.startswith("sequence_"):
        return False  # It hangs.
    if name.endswith("select"):
        # It makes slices in the declared order, and tf.data reads a mapping sorted.
        return not _unsorted(arguments[0], ["dict", "OrderedDict"])
    if "computation" in MOVES[name].arguments:
        if "overwrite" in words(arguments[-1]):
            return False  # Its reads race with its writes.
        # Its optimiser takes a row that an iterator grew to be empty, when it fills a
        # table.
        if {"iterate", "table"} <= {*words(arguments[-1])}:
            return False
        # It runs all initialisers at once, so one that reads another may fail.
        return (
            sum(
                step[1] + 1
                if step[0] == "variables"
                else step[0] in ("table", "counter")
                for step in arguments[-1]
            )
            < 2
        )
    return True


def _argument_suits_stock(form, layout, given):
    # It takes fields only in the declared order, and a dataset's only if sorted.
    # It knows no dataclass.
    if layouts.containers_of(layout) and {"reversed", "dataclass"} & {*words(given)}:
        return False
    if form == "batches":
        # It refuses attrs classes, and turns named tuples into mappings.
        return "attrs" not in words([layout, given]) and not _unsorted(
            layout, ["namedtuple"]
        )
    return form != "tf.data" or not _unsorted(layout, layouts.NAMED)


def _result_suits_stock(form, layout):
    if form == "dataset":
        if any(len(names) == 1 for _, names in layouts.containers_of(layout)):
            return False  # It takes a structure of one field for that field.
        # It may make an OrderedDict of these, and mix up their fields.
        return not {"dict", "namedtuple", "attrs"} & {*words(layout)}
    return form not in ("sparse_result", "ragged_result")  # It cannot rebuild them.


def suits_stock(program):
    """Whether stock TFF can run a program. For the rest, Python is the only judge."""
    return (
        all(_move_suits_stock(*move) for move in program["moves"])
        and all(_argument_suits_stock(*one) for one in program["takes"].values())
        and all(_result_suits_stock(*one) for one in program["gives"].values())
    )


class Stock:
    """`with Stock() as stock:` lets `stock.run(function)` call computations on TFF."""

    def __enter__(self):
        self._others = set(psutil.Process().children())
        self._context = tff.backends.test.create_sync_test_cpp_execution_context()
        return self

    def __exit__(self, *_):
        # Or a call that is still waiting would start another worker and try again.
        self._context.executor_factory.create_executor = None
        for child in set(psutil.Process().children()) - self._others:
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "worker_binary":
                    child.kill()  # TFF reaps it.

    def run(self, function):
        outcome = concurrent.futures.Future()

        def work(context):
            try:
                with tff.framework.get_context_stack().install(context):
                    outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=work, args=[self._context], daemon=True)
        thread.start()
        thread.join(PATIENCE_SECONDS)
        if not outcome.done():
            self.__exit__()
            self.__enter__()
            raise TimeoutError(f"Stock TFF gave no answer in {PATIENCE_SECONDS} s.")
        return outcome.result()
