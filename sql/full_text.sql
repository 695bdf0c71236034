-- Statements on the user's full-text indexes. {index} and {table} stand for quoted names.

-- name: select_virtual_tables
SELECT name, sql FROM sqlite_schema WHERE type = 'table' AND sql LIKE 'CREATE VIRTUAL TABLE%';

-- name: select_cbir_tables
SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table' AND name GLOB 'cbir_*'
ORDER BY name != 'cbir_images', name;

-- name: select_columns
SELECT lower(name) FROM pragma_table_info(?);

-- name: is_without_rowid
SELECT wr FROM pragma_table_list WHERE schema = 'main' AND name = ?;

-- name: has_mostly_stored_paths
SELECT avg(path IN (SELECT path FROM {table})) >= 0.5 FROM (SELECT path FROM {index} LIMIT 1000);

-- name: matches_paths
-- A contentless index returns no values, so paths are searched for as phrases under their own rowids.
SELECT 1 FROM (SELECT rowid AS source_rowid, '"' || replace(path, '"', ' ') || '"' AS phrase FROM {table} ORDER BY rowid LIMIT 20)
CROSS JOIN {index} WHERE {index} MATCH phrase AND {index}.rowid = source_rowid LIMIT 1;

-- name: may_read_cbir_tables
WITH RECURSIVE sources (name) AS (
    SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'cbir_*'
    UNION
    SELECT schema.name FROM sqlite_schema AS schema JOIN sources ON instr(lower(sql), lower(sources.name))
    WHERE type = 'view'
)
SELECT 1 FROM sources WHERE name = ? COLLATE NOCASE;

-- name: is_named_by_trigger
SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND instr(lower(sql), lower(?));

-- name: delete_source_keys
DELETE FROM cbir_meta WHERE key GLOB 'index_source:*';
