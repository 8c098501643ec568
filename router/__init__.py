"""The gRPC and HTTP fronts, placement, and each request's life."""
