"""Makes a vLLM server a producer. Only vLLM imports connector.py, the one file that needs it."""
