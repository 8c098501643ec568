"""Config readers. They import neither torch nor Ray."""
