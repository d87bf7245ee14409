"""The rows, tables and figures of mec runs."""
