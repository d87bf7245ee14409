"""The rows, tables and figures of uav runs."""
