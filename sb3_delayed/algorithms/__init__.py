"""The algorithms: their mixins and classes, collection into an interval buffer, serialization and migration."""
