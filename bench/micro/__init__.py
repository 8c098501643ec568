"""The micro-benchmarks that `kvspan bench` runs."""
