"""Imagery and labels in; shards, batches, tables and pictures out."""
