"""The home, and the records of the runs in it."""
