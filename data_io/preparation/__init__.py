"""From a source to a data set. `data_io.preparation.prepare.prepare` does it all."""
