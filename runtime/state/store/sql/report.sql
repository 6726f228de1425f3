-- name: runs_in_order
SELECT doc FROM runs ORDER BY at;

-- name: claimed_keys
SELECT grp FROM notes WHERE json_type(doc, '$.record.claim') IS NOT NULL UNION SELECT grp FROM jobs;

-- name: first_result_time
SELECT min(started_at) FROM results;

-- name: is_period_item
-- The {is_period_item} of the queries below: an item that began, was open, ended or was charged in the period.
started_at < :until AND (
    changed_at >= :since OR outcome = 'waiting' OR outcome = 'working' OR (charged_at >= :since AND EXISTS (
        SELECT 1 FROM charges WHERE charges.grp = results.grp || ' ' || results.id AND +at >= :since AND +at < :until
    ))
)

-- name: charges_by_group
SELECT agent, model, repository, total(usd), total(tokens), total(run_count), total(unpriced_run_count)
FROM charges INDEXED BY charges_by_group WHERE at >= :since AND at < :until GROUP BY agent, model, repository;

-- name: endings_by_group
SELECT agent, model, repository, outcome, count(*)
FROM endings INDEXED BY endings_by_group WHERE at >= :since AND at < :until GROUP BY agent, model, repository, outcome;

-- name: results_by_group
SELECT
    agent, model, repository,
    count(*) FILTER (WHERE :outcome = '' OR outcome = :outcome),
    count(*) FILTER (WHERE outcome = 'waiting'), count(*) FILTER (WHERE outcome = 'working'),
    total(seconds_to_pull), count(seconds_to_pull),
    total(waited_seconds) + total(max(:now - waiting_since, 0)), count(waited_seconds),
    total(review_rounds), count(review_rounds)
FROM results INDEXED BY results_by_group WHERE {is_period_item} GROUP BY agent, model, repository;

-- name: interval_figures
SELECT
    total(usd), total(tokens), total(run_count), total(unpriced_run_count),
    (SELECT count(*) FROM endings WHERE outcome = 'merged' AND at >= :since AND at < :until),
    (SELECT count(*) FROM endings WHERE outcome = 'completed' AND at >= :since AND at < :until),
    (SELECT count(*) FROM endings WHERE outcome = 'abandoned' AND at >= :since AND at < :until)
FROM charges INDEXED BY charges_by_time WHERE at >= :since AND at < :until;

-- name: result_page
-- Only the rows of the page are read from the table.
SELECT doc, (
    SELECT json_array(total(usd), total(unpriced_run_count)) FROM charges
    WHERE charges.grp = results.grp || ' ' || results.id AND +at >= :since AND +at < :until
)
FROM (
    SELECT rowid AS row FROM results INDEXED BY results_by_group
    WHERE {is_period_item} AND (:outcome = '' OR outcome = :outcome)
    ORDER BY {order} DESC, started_at DESC LIMIT :limit OFFSET :offset
) CROSS JOIN results ON results.rowid = row;
