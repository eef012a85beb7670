"""Networks that mix the levels of a feature pyramid."""
