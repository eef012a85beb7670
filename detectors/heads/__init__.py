"""Networks that turn a feature pyramid into boxes, each with its loss."""
