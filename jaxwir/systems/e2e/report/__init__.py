"""The rows, tables and figures of e2e runs."""
