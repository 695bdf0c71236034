-- The cache of the comparisons that `duplicates` makes.

-- name: select_comparisons
-- The casts guard against values of other types, which an external writer may have stored.
SELECT CAST(first_hash AS BLOB), CAST(second_hash AS BLOB), CAST(kind AS TEXT), CAST(version AS BLOB),
    CAST(result AS BLOB)
FROM cbir_comparisons;

-- name: upsert_comparison
-- Another connection may have deleted an image since it was compared.
INSERT OR REPLACE INTO cbir_comparisons (first_hash, second_hash, kind, version, result)
SELECT first.hash, second.hash, ?5, ?6, CAST(?7 AS TEXT)
FROM cbir_images AS first, cbir_images AS second
WHERE first.id = ?1 AND second.id = ?2 AND first.hash = ?3 AND second.hash = ?4;
