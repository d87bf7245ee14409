"""The rows, tables and figures of a study."""
