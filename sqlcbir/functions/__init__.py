"""The SQL functions, declared once for both apsw and sqlite3."""
