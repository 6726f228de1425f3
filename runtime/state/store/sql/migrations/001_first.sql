-- Every table holds JSON documents under (grp, id). What is searched for is a generated column.

-- The mirror. An item's grp is its item key; a comment's is its item's.
CREATE TABLE items (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    tracker TEXT AS (json_extract(doc, '$.tracker')) STORED,
    identifier TEXT COLLATE NOCASE AS (json_extract(doc, '$.item.identifier')) STORED,
    open INTEGER AS (json_extract(doc, '$.item.state_type') NOT IN ('completed', 'canceled')) STORED,
    updated_at REAL AS (json_extract(doc, '$.item.updated_at')) STORED,
    write_key TEXT AS (json_extract(doc, '$.record.key')) STORED,
    labels TEXT AS (coalesce(json_extract(doc, '$.item.labels'), '[]')) STORED,
    is_pull INTEGER AS (coalesce(json_extract(doc, '$.item.is_pull'), 0)) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX items_by_state ON items (tracker, open, updated_at);
CREATE INDEX items_by_labels ON items (tracker, is_pull, open, labels, updated_at, grp);
CREATE INDEX items_by_identifier ON items (tracker, identifier);
CREATE INDEX items_by_write ON items (write_key) WHERE write_key IS NOT NULL;
CREATE TABLE notes (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id));

CREATE TABLE cursors (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE cycles (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE inbox (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE pending (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE outbox (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE failed (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE jobs (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE talk (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE spend (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE health (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE nudges (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE kv (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;

-- The two logs. Their grp is an item key, or empty.
CREATE TABLE runs (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    at REAL AS (json_extract(doc, '$.at')) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX runs_by_time ON runs (at);
CREATE TABLE decisions (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    at REAL AS (json_extract(doc, '$.at')) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX decisions_by_time ON decisions (at);
