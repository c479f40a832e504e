# Prometheus alert rules for nanguard.sinks.Prometheus.
#
# `increase` misses what a counter held at its first scrape, and forgets a process that has died.
# So each rule compares the last value seen with the one before the window, or with 0.
groups:
  - name: nanguard
    rules:
      - alert: NanguardBadStep
        expr: >
          last_over_time(nanguard_failures_total[10m]) > 0
          unless last_over_time(nanguard_failures_total[10m]) == nanguard_failures_total offset 10m
        labels:
          severity: critical
        annotations:
          summary: "NaN or Inf in {{ $labels.function }} on {{ $labels.instance }}"
      - alert: NanguardOverflowAhead
        expr: >
          last_over_time(nanguard_warnings_total[10m]) > 0
          unless last_over_time(nanguard_warnings_total[10m]) == nanguard_warnings_total offset 10m
        labels:
          severity: warning
        annotations:
          summary: "A leaf of {{ $labels.function }} is growing toward overflow, or its loss is rising"
