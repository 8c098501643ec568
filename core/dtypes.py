"""Element types by name, for code that does not import torch. The names are torch's."""

ITEM_SIZE = {"float32": 4, "bfloat16": 2, "float16": 2}
