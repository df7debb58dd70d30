"""One module for each command. Each holds the function of the Python API with the same name."""
