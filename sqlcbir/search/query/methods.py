"""The registry of search methods, from which every interface lists them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SearchMethod:
    """The declaration of a search method."""

    name: str
    label: str
    """The display name on Datasette's search page."""
    ranker: str
    """The import path of its `Ranker` subclass, as "module:Class"."""
    supported_options: tuple[str, ...]
    """The names of the options that it supports in addition to the common ones. Any other option is an error."""
    unsupported_option_reason: str = ""
    """A sentence for the error message about an unsupported option."""
    supports_named_weights: bool = False
    """Whether weights may be specified per channel. Otherwise they are a single number."""
    columns: tuple[str, ...] = ()
    """The result columns in addition to "id" and "score"."""

    @property
    def takes_feedback(self) -> bool:
        """Whether the method supports relevance feedback: multiple positive and negative examples."""
        return "unlike_id" in self.supported_options


_BLEND = SearchMethod(
    "blend",
    "Blend of channels",
    "sqlcbir.search.rankers.blend:BlendRanker",
    supported_options=(
        *("weights", "unlike", "unlike_id", "unlike_key", "text", "unlike_text"),
        *("vectors", "color", "sketch", "any_orientation", "explain"),
    ),
    supports_named_weights=True,
    columns=("orientation",),
)
METHODS = {
    method.name: method
    for method in [
        _BLEND,
        replace(_BLEND, name="related", label="Related images", ranker="sqlcbir.search.rankers.related:RelatedRanker"),
        SearchMethod(
            "clusters",
            "Mean-shift clusters",
            "sqlcbir.search.rankers.clusters:ClustersRanker",
            supported_options=("weights", "clusters", "explain"),
            unsupported_option_reason=(
                "It compares the colours and sizes of one image's regions, which no turn or flip changes."
            ),
        ),
        SearchMethod(
            "centroid",
            "VQ code and centroids",
            "sqlcbir.search.rankers.centroid:CentroidRanker",
            supported_options=("any_orientation", "explain"),
            unsupported_option_reason="It compares one image by one distance.",
            columns=("orientation", "distance", "vq_code"),
        ),
    ]
}
