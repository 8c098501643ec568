"""The `kvspan` command."""
