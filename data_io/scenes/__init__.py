"""Readers of imagery. `data_io.scenes.opening.open_scene` picks one."""
