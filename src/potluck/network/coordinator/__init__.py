"""The coordinator: one HTTPS port, a SQLite file and a folder."""
