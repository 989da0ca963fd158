"""The history networks and the encoding of their inputs, in plain torch."""
