"""The database schema and its queries, for both apsw and sqlite3 connections."""
