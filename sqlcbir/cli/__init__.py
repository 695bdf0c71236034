"""The command-line interface, with one module per command. No other package opens apsw connections or prints."""
