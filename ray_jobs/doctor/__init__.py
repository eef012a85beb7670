"""`satdet doctor`: tries what a training needs, on every node."""
