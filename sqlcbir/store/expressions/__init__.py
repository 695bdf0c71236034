"""Analyzes and binds the SQL expressions that users write, such as `where`, `group_by` and `sort`."""
