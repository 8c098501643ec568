"""Element types by name, for code that does not import torch."""

# What a model can compute in. The names are torch's.
ITEM_SIZE = {"float32": 4, "bfloat16": 2, "float16": 2}

# Only a cache can be fp8: e4m3 values, and for each row a float32 scale to multiply them by.
FP8 = "fp8"
CACHE_DTYPES = (*ITEM_SIZE, FP8)


def row_planes(dtype: str, width: int) -> tuple[tuple[str, int, int], ...]:
    """The arrays that hold a row of `width` values: torch's dtype, elements and bytes of each."""
    if dtype == FP8:
        return ("float8_e4m3fn", width, width), ("float32", 1, 4)
    return ((dtype, width, width * ITEM_SIZE[dtype]),)
