"""A seeded simulation of a whole deployment. See docs/internals/simulation.md."""
