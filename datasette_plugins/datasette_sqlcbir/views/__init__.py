"""The pages and the JSON API. A view receives a `RequestContext`, so permissions have already been checked."""
