"""The type of the integer arrays that the cryptography works on."""

from typing import Any

from numpy.typing import NDArray

# NumPy's stubs allow no arithmetic on arrays whose type is chosen at run time.
Array = NDArray[Any]
