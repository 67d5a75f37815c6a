"""The compiled engine, and the libraries that it needs."""
