"""Transitions and their reward intervals: boundary detection, the interval index, batches and replay buffers."""
