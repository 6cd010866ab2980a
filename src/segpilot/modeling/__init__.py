"""Networks, loss, optimiser, post-transforms and checkpoints, built from the resolved config."""
