"""The ``sb3-delayed`` command, which runs a sweep spec and writes its tables and plots."""
