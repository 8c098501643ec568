"""The store: prefixes in a folder that workers and deployments share."""
