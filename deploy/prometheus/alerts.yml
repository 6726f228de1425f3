groups:
  - name: boardmate
    rules:
      - alert: BoardmateFleetDown
        expr: up{job="boardmate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The fleet does not answer."
      - alert: BoardmateNotReady
        expr: boardmate_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The fleet has not finished starting, or cannot write its state directory."
      - alert: BoardmatePollingIsBehind
        expr: boardmate_poll_lag_seconds > 300 + 3 * boardmate_poll_interval_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The tracker {{ $labels.tracker }} is not being read."
      - alert: BoardmateOutboxIsStuck
        expr: boardmate_outbox_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A write to {{ $labels.tracker }} has waited for over 15 minutes."
      - alert: BoardmateWritesRefused
        expr: increase(boardmate_writes_total{outcome="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The tracker {{ $labels.tracker }} refused a write."
      - alert: BoardmateQuotaIsLow
        expr: boardmate_tracker_quota_remaining < 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The rate limit of {{ $labels.tracker }} is nearly spent."
      - alert: BoardmateRunsAreFailing
        expr: |
          sum without (kind, outcome) (increase(boardmate_runs_total{outcome="failed"}[30m])) >= 5
          unless sum without (kind, outcome) (increase(boardmate_runs_total{outcome="finished"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} keeps failing, and has finished nothing in 30 minutes."
      - alert: BoardmateExecutorPaused
        expr: boardmate_executor_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Several items failed alike on {{ $labels.executor }}; check its key and its quota."
      - alert: BoardmateBudgetNearlySpent
        expr: boardmate_daily_spent / boardmate_daily_limit > 0.9
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of the day's {{ $labels.budget }} budget is spent."
      - alert: BoardmateBlockerStaysOpen
        expr: boardmate_announcements{priority="CI-Blocker"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A CI-Blocker has suspended work for an hour."
      - alert: BoardmateQuestionUnanswered
        expr: boardmate_longest_wait_seconds{phase="parked"} > 86400
        labels: {severity: info}
        annotations:
          summary: "A question has waited for over a day."
      - alert: BoardmateActorKeepsCrashing
        expr: increase(boardmate_actor_restarts_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "The actor {{ $labels.kind }} keeps crashing; the log has the cause."
      - alert: BoardmateMailboxIsBackedUp
        expr: boardmate_mailbox_depth > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The actor {{ $labels.kind }} is not keeping up with its messages."
