-- From format 2 to format 3. No existing table changes; the new tables and triggers are created from schema.sql.

-- The database may already be public, so it gains metadata only on request.
INSERT OR REPLACE INTO cbir_meta VALUES ('stores_metadata', 'undecided');

-- Retries each failed file with the current decoders.
UPDATE cbir_failures SET decoders = NULL;
