"""Element types by name, for code that does not import torch."""

# The dtypes that a model can compute in, by torch's names, and their sizes in bytes.
ITEM_SIZE = {"float32": 4, "bfloat16": 2, "float16": 2}

# Only a cache can be fp8: e4m3 values, with a float32 scale for each row.
FP8 = "fp8"
CACHE_DTYPES = (*ITEM_SIZE, FP8)


def row_planes(dtype: str, width: int) -> tuple[tuple[str, int, int], ...]:
    """Return (torch dtype, elements, bytes) for each array that stores a row of `width` values.

    An fp8 row has two such planes, its values and its scale. Any other row has one.
    """
    if dtype == FP8:
        return ("float8_e4m3fn", width, width), ("float32", 1, 4)
    return ((dtype, width, width * ITEM_SIZE[dtype]),)
