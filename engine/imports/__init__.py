"""Fills a request's pages from another worker's span. Both roles do this."""
