"""Settings and the types that every layer shares."""
