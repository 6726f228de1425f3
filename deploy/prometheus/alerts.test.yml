# promtool test rules alerts.test.yml. Each alert has a case in which it fires and a near one in which it does not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="boardmate"}', values: 0x70}
    alert_rule_test:
      - alertname: BoardmateFleetDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, job: boardmate}
            exp_annotations: {summary: "The fleet does not answer."}
  - interval: 1m
    input_series:
      - {series: 'up{job="boardmate"}', values: 1x70}
    alert_rule_test: [{alertname: BoardmateFleetDown, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_ready', values: 0x70}
    alert_rule_test:
      - alertname: BoardmateNotReady
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The fleet has not finished starting, or cannot write its state directory."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_ready', values: 0x10 1x60}
    alert_rule_test: [{alertname: BoardmateNotReady, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_poll_lag_seconds{tracker="main"}', values: 0+60x70}
      - {series: 'boardmate_poll_interval_seconds{tracker="main"}', values: 5x70}
    alert_rule_test:
      - alertname: BoardmatePollingIsBehind
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, tracker: main}
            exp_annotations: {summary: "The tracker main is not being read."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_poll_lag_seconds{tracker="main"}', values: 900x70}
      - {series: 'boardmate_poll_interval_seconds{tracker="main"}', values: 900x70}
    alert_rule_test: [{alertname: BoardmatePollingIsBehind, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_outbox_age_seconds{tracker="main"}', values: 0+60x70}
    alert_rule_test:
      - alertname: BoardmateOutboxIsStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, tracker: main}
            exp_annotations: {summary: "A write to main has waited for over 15 minutes."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_outbox_age_seconds{tracker="main"}', values: 600x70}
    alert_rule_test: [{alertname: BoardmateOutboxIsStuck, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_writes_total{tracker="main",outcome="failed"}', values: 0x30 1x40}
    alert_rule_test:
      - alertname: BoardmateWritesRefused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, tracker: main, outcome: failed}
            exp_annotations: {summary: "The tracker main refused a write."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_writes_total{tracker="main",outcome="failed"}', values: 3x70}
    alert_rule_test: [{alertname: BoardmateWritesRefused, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_tracker_quota_remaining{tracker="main"}', values: 40x70}
    alert_rule_test:
      - alertname: BoardmateQuotaIsLow
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, tracker: main}
            exp_annotations: {summary: "The rate limit of main is nearly spent."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_tracker_quota_remaining{tracker="main"}', values: 4000x70}
    alert_rule_test: [{alertname: BoardmateQuotaIsLow, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_runs_total{agent="DEV",kind="work",outcome="failed"}', values: 0+1x70}
      - {series: 'boardmate_runs_total{agent="DEV",kind="work",outcome="finished"}', values: 4x70}
    alert_rule_test:
      - alertname: BoardmateRunsAreFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, agent: DEV}
            exp_annotations: {summary: "DEV keeps failing, and has finished nothing in 30 minutes."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_runs_total{agent="DEV",kind="work",outcome="failed"}', values: 0+1x70}
      - {series: 'boardmate_runs_total{agent="DEV",kind="work",outcome="finished"}', values: 0+1x70}
    alert_rule_test: [{alertname: BoardmateRunsAreFailing, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_executor_paused{executor="claude"}', values: 1x70}
    alert_rule_test:
      - alertname: BoardmateExecutorPaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, executor: claude}
            exp_annotations: {summary: "Several items failed alike on claude; check its key and its quota."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_executor_paused{executor="claude"}', values: 0x70}
    alert_rule_test: [{alertname: BoardmateExecutorPaused, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_daily_spent{budget="usd"}', values: 190x70}
      - {series: 'boardmate_daily_limit{budget="usd"}', values: 200x70}
    alert_rule_test:
      - alertname: BoardmateBudgetNearlySpent
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, budget: usd}
            exp_annotations: {summary: "Over 90% of the day's usd budget is spent."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_daily_spent{budget="usd"}', values: 170x70}
      - {series: 'boardmate_daily_limit{budget="usd"}', values: 200x70}
    alert_rule_test: [{alertname: BoardmateBudgetNearlySpent, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_announcements{priority="CI-Blocker"}', values: 1x70}
    alert_rule_test:
      - alertname: BoardmateBlockerStaysOpen
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, priority: CI-Blocker}
            exp_annotations: {summary: "A CI-Blocker has suspended work for an hour."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_announcements{priority="CI-Blocker"}', values: 1x30 0x40}
    alert_rule_test: [{alertname: BoardmateBlockerStaysOpen, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_longest_wait_seconds{phase="parked"}', values: 90000x70}
    alert_rule_test:
      - alertname: BoardmateQuestionUnanswered
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, phase: parked}
            exp_annotations: {summary: "A question has waited for over a day."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_longest_wait_seconds{phase="parked"}', values: 7200x70}
    alert_rule_test: [{alertname: BoardmateQuestionUnanswered, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_actor_restarts_total{kind="worker"}', values: 0+1x70}
    alert_rule_test:
      - alertname: BoardmateActorKeepsCrashing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, kind: worker}
            exp_annotations: {summary: "The actor worker keeps crashing; the log has the cause."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_actor_restarts_total{kind="worker"}', values: 0x60 1x10}
    alert_rule_test: [{alertname: BoardmateActorKeepsCrashing, eval_time: 65m}]

  - interval: 1m
    input_series:
      - {series: 'boardmate_mailbox_depth{kind="dispatcher"}', values: 5000x70}
    alert_rule_test:
      - alertname: BoardmateMailboxIsBackedUp
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, kind: dispatcher}
            exp_annotations: {summary: "The actor dispatcher is not keeping up with its messages."}
  - interval: 1m
    input_series:
      - {series: 'boardmate_mailbox_depth{kind="dispatcher"}', values: 0x60 5000x10}
    alert_rule_test: [{alertname: BoardmateMailboxIsBackedUp, eval_time: 65m}]
