"""Executors take the micro-batches of an update and leave its gradients. `run_update` then steps the optimizer."""
