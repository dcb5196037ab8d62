"""The benchmark: verifies a layer, then times it beside its baselines."""
