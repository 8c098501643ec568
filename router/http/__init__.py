"""The HTTP server: OpenAI's API, the metrics and the status page."""
