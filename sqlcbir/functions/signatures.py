"""The names and signatures of the SQL functions. It imports no other module, so that a host starts quickly."""

from typing import NamedTuple

type SqlValue = int | float | str | bytes | None


class FunctionSignature(NamedTuple):
    """The accepted argument counts and the properties of an SQL function."""

    arities: range
    deterministic: bool = True
    """The result depends only on the arguments. A table is read only to choose between NULL and an error."""
    decodes_image: bool = False
    """The first argument is an encoded image, so a single call can be slow."""


SIGNATURES = {
    "cbir_features": FunctionSignature(range(1, 3), decodes_image=True),
    "cbir_sim": FunctionSignature(range(2, 5)),
    "cbir_cluster_sim": FunctionSignature(range(2, 5)),
    "cbir_centroid_distance": FunctionSignature(range(2, 4)),
    "cbir_histogram_distance": FunctionSignature(range(2, 5)),
    "cbir_color_sim": FunctionSignature(range(2, 3)),
    "cbir_text_sim": FunctionSignature(range(2, 3)),
    "cbir_has_channel": FunctionSignature(range(2, 3)),
    "cbir_explain": FunctionSignature(range(2, 5)),
    "cbir_vq_code": FunctionSignature(range(1, 2), deterministic=False),
    "cbir_search_json": FunctionSignature(range(2, 4), deterministic=False),
    "cbir_lookup_json": FunctionSignature(range(1, 3), deterministic=False, decodes_image=True),
}
