"""Wrappers and environments with delayed rewards."""
