"""Runs the real trainer from a job file, and writes results that InfiniMetrics' tools read."""
