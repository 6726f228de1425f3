-- The CRC-32 of each row's grp, id and doc. It is null in a row that schema 1 wrote.
ALTER TABLE items ADD COLUMN checksum INTEGER;
ALTER TABLE notes ADD COLUMN checksum INTEGER;
ALTER TABLE cursors ADD COLUMN checksum INTEGER;
ALTER TABLE cycles ADD COLUMN checksum INTEGER;
ALTER TABLE inbox ADD COLUMN checksum INTEGER;
ALTER TABLE pending ADD COLUMN checksum INTEGER;
ALTER TABLE outbox ADD COLUMN checksum INTEGER;
ALTER TABLE failed ADD COLUMN checksum INTEGER;
ALTER TABLE jobs ADD COLUMN checksum INTEGER;
ALTER TABLE talk ADD COLUMN checksum INTEGER;
ALTER TABLE spend ADD COLUMN checksum INTEGER;
ALTER TABLE health ADD COLUMN checksum INTEGER;
ALTER TABLE nudges ADD COLUMN checksum INTEGER;
ALTER TABLE kv ADD COLUMN checksum INTEGER;
ALTER TABLE runs ADD COLUMN checksum INTEGER;
ALTER TABLE decisions ADD COLUMN checksum INTEGER;

-- A search reads only this index. SQLite folds the case of ASCII alone, so other text is stored folded.
UPDATE items SET doc = json_set(doc, '$.search_text', build_search_text(identifier, json_extract(doc, '$.item.title')))
WHERE identifier || json_extract(doc, '$.item.title') GLOB '*[^' || char(1) || '-' || char(127) || ']*';
DROP INDEX items_by_labels;
CREATE INDEX items_by_labels ON items (
    tracker, is_pull, open, labels, updated_at, grp,
    coalesce(json_extract(doc, '$.search_text'), lower(identifier || ' ' || json_extract(doc, '$.item.title')))
);

-- Each item's budget account. Schema 1 kept that spend in the item's job or claims, and in its reply state.
CREATE TABLE accounts (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, checksum INTEGER, PRIMARY KEY (grp, id)
) WITHOUT ROWID;
WITH claims (grp, spend, usd) AS (
    SELECT grp, json_extract(doc, '$.record.claim.spend'), max(coalesce(json_extract(doc, '$.record.claim.spend.usd'), 0))
    FROM notes
    WHERE json_extract(doc, '$.source') = 'agent' AND json_type(doc, '$.record.claim.spend') IS NOT NULL
        AND grp NOT IN (SELECT grp FROM jobs)
    GROUP BY grp
), parts (grp, spend) AS (
    SELECT grp, spend FROM claims
    UNION ALL SELECT grp, json_extract(doc, '$.spend') FROM jobs
    UNION ALL SELECT grp, json_extract(doc, '$.spend') FROM talk
)
INSERT INTO accounts (grp, id, doc)
SELECT grp, '', json_object('total', json_array(
    total(json_extract(spend, '$.usd')), coalesce(sum(json_extract(spend, '$.tokens')), 0),
    coalesce(sum(json_extract(spend, '$.runs')), 0), total(json_extract(spend, '$.seconds'))
))
FROM parts WHERE spend IS NOT NULL GROUP BY grp;

-- A write's guard lists its preconditions. Schema 1 had a field for each, which was left out unless it was set.
-- Given two paths, json_extract keeps every digit of a number, so a heartbeat still compares equal.
CREATE TEMP TABLE guards AS
WITH old (guard) AS (
    SELECT json_extract(doc, '$.guard') FROM outbox UNION SELECT json_extract(doc, '$.write.guard') FROM failed
)
SELECT guard AS old, json_object(
    'key', json_extract(guard, '$.key'),
    'prefix', json_extract(guard, '$.prefix'),
    'preconditions', json((SELECT json_group_array(json(value)) FROM json_each(json_array(
        iif(json_extract(guard, '$.until'), json_object('type', 'BeforeDeadline',
            'deadline', json(trim(json_extract(guard, '$.until', '$.absent'), '[,null]'))), NULL),
        iif(json_extract(guard, '$.epoch'),
            json_object('type', 'NotOutranked', 'epoch', json_extract(guard, '$.epoch')), NULL),
        iif(json_extract(guard, '$.claiming'),
            json_object('type', 'Claimable', 'epoch', json_extract(guard, '$.claiming')), NULL),
        iif(json_extract(guard, '$.heartbeat'), json_object('type', 'SameHeartbeat',
            'heartbeat', json(trim(json_extract(guard, '$.heartbeat', '$.absent'), '[,null]'))), NULL),
        iif(json_array_length(guard, '$.replies_to'),
            json_object('type', 'Unanswered', 'comment_ids', json(json_extract(guard, '$.replies_to'))), NULL),
        iif(json_extract(guard, '$.open') OR json_extract(guard, '$.progress'), '{"type":"ItemOpen"}', NULL),
        iif(json_extract(guard, '$.progress'), '{"type":"NotHeld"}', NULL),
        iif(json_extract(guard, '$.progress'), '{"type":"NotReassigned"}', NULL),
        iif(json_extract(guard, '$.progress') AND json_extract(guard, '$.epoch'), '{"type":"LeaseValid"}', NULL),
        iif(json_extract(guard, '$.progress') AND json_extract(guard, '$.labelled'), '{"type":"HasClaimedLabel"}', NULL),
        iif(json_extract(guard, '$.progress'), '{"type":"NotBlocked"}', NULL)
    )) WHERE value IS NOT NULL))
) AS new FROM old WHERE guard IS NOT NULL;
UPDATE outbox SET doc = json_set(doc, '$.guard', json(new)) FROM guards WHERE old = json_extract(doc, '$.guard');
UPDATE failed SET doc = json_set(doc, '$.write.guard', json(new)) FROM guards WHERE old = json_extract(doc, '$.write.guard');
DROP TABLE guards;

-- A job of schema 1 is one flat object. json_patch drops the fields that it lacks, json_type keeps a boolean from
-- becoming a number, and quote keeps every digit of a time.
UPDATE jobs SET doc = json_patch('{}', json_object(
    'id', json_extract(doc, '$.id'),
    'key', json_extract(doc, '$.key'),
    'prefix', json_extract(doc, '$.prefix'),
    'phase', json_extract(doc, '$.phase'),
    'reason', json_extract(doc, '$.reason'),
    'since', json(quote(coalesce(json_extract(doc, '$.since'), 0))),
    'claim', json_object(
        'epoch', json_extract(doc, '$.epoch'),
        'comment_key', json_extract(doc, '$.claim_key'),
        'is_won', json(json_type(doc, '$.won')),
        'active_since', json(quote(coalesce(json_extract(doc, '$.active_since'), 0))),
        'posted_state', json_extract(doc, '$.noted'),
        'posted_at', json(quote(coalesce(json_extract(doc, '$.noted_at'), 0))),
        'question_key', json_extract(doc, '$.question'),
        'question', json_extract(doc, '$.asked'),
        'hold_key', json_extract(doc, '$.hold_key'),
        'is_inherited', json(json_type(doc, '$.inherited'))
    ),
    'attempt', json_object(
        'item_text', json_extract(doc, '$.brief'),
        'run_serial', json_extract(doc, '$.serial'),
        'failed_count', json_extract(doc, '$.attempts'),
        'failures', json_extract(doc, '$.failures'),
        'refunded_signature', json_extract(doc, '$.pardoned'),
        'postponement_count', json_extract(doc, '$.postponements'),
        'retry_at', json(quote(coalesce(json_extract(doc, '$.retry_at'), 0))),
        'session', json_extract(doc, '$.session'),
        'outcome', json_extract(doc, '$.outcome'),
        'feedback', json_extract(doc, '$.feedback'),
        'needs_base_merge', json(json_type(doc, '$.merge_base')),
        'answer', json_extract(doc, '$.answer'),
        'decision_files', json_extract(doc, '$.decisions'),
        'assumptions', json_extract(doc, '$.assumptions')
    ),
    'delivery', json_object(
        'is_verified', json(json_type(doc, '$.verified')),
        'has_changes', json(json_type(doc, '$.changed')),
        'head', json_extract(doc, '$.head'),
        'pull_head', json_extract(doc, '$.pull_head'),
        'delivered', json_extract(doc, '$.delivered'),
        'pull_id', json_extract(doc, '$.pull'),
        'pull_url', json_extract(doc, '$.pull_url'),
        'pull_write_key', json_extract(doc, '$.pull_write'),
        'reviews_after', json(quote(coalesce(json_extract(doc, '$.reviews_after'), 0))),
        'handled_problems', json_extract(doc, '$.handled')
    )
));

-- The results ledger. A report reads only the indexes, each in the order in which it groups.
CREATE TABLE results (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, checksum INTEGER,
    agent TEXT AS (json_extract(doc, '$.agent')) STORED,
    model TEXT AS (coalesce(json_extract(doc, '$.model'), '')) STORED,
    repository TEXT AS (coalesce(json_extract(doc, '$.repository'), '')) STORED,
    outcome TEXT AS (json_extract(doc, '$.outcome')) STORED,
    started_at REAL AS (json_extract(doc, '$.started_at')) STORED,
    changed_at REAL AS (json_extract(doc, '$.changed_at')) STORED,
    charged_at REAL AS (coalesce(json_extract(doc, '$.charged_at'), 0)) STORED,
    usd REAL AS (coalesce(json_extract(doc, '$.usd'), 0)) STORED,
    seconds_to_pull REAL AS (json_extract(doc, '$.seconds_to_pull')) STORED,
    -- Null for replies and scheduled runs, which wait for nobody.
    waited_seconds REAL AS (
        iif(json_extract(doc, '$.kind') = 'work', coalesce(json_extract(doc, '$.waited_seconds'), 0), NULL)
    ) STORED,
    waiting_since REAL AS (json_extract(doc, '$.waiting_since')) STORED,
    review_rounds INTEGER AS (json_extract(doc, '$.review_rounds')) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX results_by_group ON results (
    agent, model, repository, started_at, changed_at, charged_at, outcome,
    usd, seconds_to_pull, waited_seconds, waiting_since, review_rounds
);
CREATE TABLE charges (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, checksum INTEGER,
    at REAL AS (json_extract(doc, '$[0]')) STORED,
    agent TEXT AS (json_extract(doc, '$[1]')) STORED,
    model TEXT AS (json_extract(doc, '$[2]')) STORED,
    repository TEXT AS (json_extract(doc, '$[3]')) STORED,
    usd REAL AS (json_extract(doc, '$[4]')) STORED,
    tokens INTEGER AS (json_extract(doc, '$[5]')) STORED,
    run_count INTEGER AS (json_extract(doc, '$[6]')) STORED,
    unpriced_run_count INTEGER AS (json_extract(doc, '$[7]')) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX charges_by_time ON charges (at, usd, tokens, run_count, unpriced_run_count);
CREATE INDEX charges_by_group ON charges (agent, model, repository, at, usd, tokens, run_count, unpriced_run_count);
CREATE TABLE endings (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, checksum INTEGER,
    at REAL AS (json_extract(doc, '$[0]')) STORED,
    agent TEXT AS (json_extract(doc, '$[1]')) STORED,
    model TEXT AS (json_extract(doc, '$[2]')) STORED,
    repository TEXT AS (json_extract(doc, '$[3]')) STORED,
    outcome TEXT AS (json_extract(doc, '$[4]')) STORED,
    PRIMARY KEY (grp, id)
);
CREATE INDEX endings_by_time ON endings (outcome, at);
CREATE INDEX endings_by_group ON endings (agent, model, repository, outcome, at);
-- Schema 1 has whether a pull request was merged only in the forge's own payload.
UPDATE items SET doc = json_set(doc, '$.item.is_merged', json('true'))
WHERE is_pull AND json_extract(doc, '$.item.raw.pull_request.merged_at') IS NOT NULL;
INSERT INTO kv (grp, id, doc)
SELECT 'results', 'needs_backfill', 'true' WHERE EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM notes);
