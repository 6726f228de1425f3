-- name: group
SELECT id, doc FROM {table} WHERE grp = ?;

-- name: everything
SELECT grp, id, doc FROM {table};

-- name: checksums
SELECT grp, id, doc, checksum FROM {table};

-- name: schema_objects
SELECT name, sql FROM sqlite_schema WHERE sql IS NOT NULL;

-- name: instance_copy
SELECT json_extract(doc, '$') FROM kv WHERE grp = 'fleet' AND id = 'instance';

-- name: batch_view
-- One insert into this view applies the changes to every table, atomically and in a single trip to the writer's thread.
-- Each column is a JSON array of [grp, id, doc, checksum], or null if its table is unchanged.
DROP VIEW IF EXISTS temp.batch;
CREATE TEMP VIEW batch ({columns}) AS SELECT {nulls};

-- name: batch_trigger
-- A null doc deletes the row.
CREATE TEMP TRIGGER apply_{table} INSTEAD OF INSERT ON batch WHEN NEW.{table} IS NOT NULL BEGIN
    INSERT OR REPLACE INTO {table} (grp, id, doc, checksum)
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'), json_extract(value, '$[3]')
    FROM json_each(NEW.{table}) WHERE json_type(value, '$[2]') != 'null';
    DELETE FROM {table} WHERE (grp, id) IN (
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]')
        FROM json_each(NEW.{table}) WHERE json_type(value, '$[2]') = 'null'
    );
END;

-- name: apply_batch
INSERT INTO batch VALUES ({marks});

-- name: open_items
SELECT doc FROM items WHERE tracker = :tracker AND open = 1;

-- name: notable_items
-- The open ones that have one of these label sets, an assignee, a delegate or a blocker.
SELECT doc FROM items WHERE tracker = :tracker AND open = 1 AND (
    labels IN (SELECT value FROM json_each(:sets))
    OR json_array_length(doc, '$.item.assignees') OR json_array_length(doc, '$.item.blocked_by')
    OR json_extract(doc, '$.item.delegate') != ''
);

-- name: item_keys
SELECT grp FROM items WHERE tracker = :tracker AND open >= :open;

-- name: items_by_keys
SELECT doc FROM json_each(:keys) CROSS JOIN items ON grp = value;

-- name: item_by_identifier
SELECT doc FROM items WHERE tracker = :tracker AND identifier = :identifier;

-- name: items_by_write
SELECT doc FROM items WHERE write_key = :key AND tracker = :tracker;

-- name: label_sets
SELECT labels, open, count(*) FROM items INDEXED BY items_by_labels
WHERE tracker = :tracker AND is_pull = 0 AND grp NOT IN (SELECT value FROM json_each(:claimed))
GROUP BY open, labels;

-- name: pull_label_sets
SELECT labels, count(*) FROM items INDEXED BY items_by_labels
WHERE tracker = :tracker AND is_pull = 1 AND open = 1 GROUP BY labels;

-- name: labelled_items
SELECT doc FROM items INDEXED BY items_by_labels
WHERE tracker = :tracker AND is_pull = 0 AND open = 1 AND labels IN (SELECT value FROM json_each(:sets));

-- name: item_page
-- The items without a job in these groups of [tracker, open, labels], and those with these keys, that have every word.
-- The item that the search names comes first. `text` is the expression in items_by_labels, so that no row is read.
WITH found (updated_at, grp, text) AS (
    SELECT updated_at, grp,
        coalesce(json_extract(doc, '$.search_text'), lower(identifier || ' ' || json_extract(doc, '$.item.title')))
    FROM json_each(:groups) CROSS JOIN items INDEXED BY items_by_labels
    WHERE tracker = json_extract(value, '$[0]') AND is_pull = 0 AND open = json_extract(value, '$[1]')
        AND labels = json_extract(value, '$[2]') AND grp NOT IN (SELECT value FROM json_each(:claimed))
    UNION ALL
    SELECT updated_at, grp,
        coalesce(json_extract(doc, '$.search_text'), lower(identifier || ' ' || json_extract(doc, '$.item.title')))
    FROM items WHERE grp IN (SELECT value FROM json_each(:keys))
),
other_words (word) AS MATERIALIZED (SELECT value FROM json_each(:other_words))
SELECT grp FROM found
WHERE :word = '' OR +grp IN (SELECT value FROM json_each(:named)) OR (
    instr(text, :word) AND (:other_words = '[]' OR NOT EXISTS (SELECT 1 FROM other_words WHERE NOT instr(text, word)))
)
ORDER BY
    CASE WHEN :word = '' THEN 0 WHEN grp IN (SELECT value FROM json_each(:named)) THEN 1
    ELSE instr(text, '-' || :word || ' ') BETWEEN 1 AND instr(text, ' ') END DESC,
    updated_at DESC, grp DESC
LIMIT :limit OFFSET :offset;

-- name: open_fix_items
SELECT doc FROM items INDEXED BY items_by_write
WHERE write_key >= 'fix-' AND write_key < 'fix.' AND tracker = :tracker AND open = 1;

-- name: latest_items
SELECT doc FROM (
    SELECT * FROM (SELECT doc, updated_at FROM items WHERE tracker = :tracker AND open = 0 ORDER BY 2 DESC LIMIT :limit)
    UNION ALL
    SELECT * FROM (SELECT doc, updated_at FROM items WHERE tracker = :tracker AND open = 1 ORDER BY 2 DESC LIMIT :limit)
) ORDER BY updated_at DESC LIMIT :limit;

-- name: stale_items
SELECT doc FROM items WHERE tracker = :tracker AND open = 0 AND updated_at < :before;

-- name: recent_runs
SELECT doc FROM runs ORDER BY at DESC LIMIT :limit;

-- name: item_runs
SELECT doc FROM runs WHERE grp = :key ORDER BY at DESC LIMIT :limit;

-- name: recent_decisions
SELECT doc FROM decisions ORDER BY at DESC, id DESC LIMIT :limit;

-- name: item_decisions
SELECT doc FROM decisions WHERE grp = :key ORDER BY at DESC, id DESC LIMIT :limit;

-- name: prune_runs
DELETE FROM runs WHERE at < :before RETURNING doc;

-- name: prune_decisions
DELETE FROM decisions WHERE at < :before;

-- name: changed_items
SELECT doc FROM items WHERE tracker = :tracker AND open IN (0, 1) AND updated_at >= :since;
