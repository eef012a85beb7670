"""Readers of label files. `data_io.labels.recognition.read_source` picks one."""
