"""The prefill role: compute a prompt, and export its cache as a span."""
