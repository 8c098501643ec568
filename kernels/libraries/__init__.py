"""The Triton back end with library kernels added. docs/libraries.md lists them."""
