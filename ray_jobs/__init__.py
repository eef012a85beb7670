"""The commands: experiments, runs on Ray Train, tracking and prediction."""
