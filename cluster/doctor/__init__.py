"""`kvspan doctor`, which checks a cluster before a deployment starts on it."""
