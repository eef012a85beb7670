"""From network outputs to final boxes."""
