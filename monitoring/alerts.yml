# Prometheus alert rules for hiradix, as a library, under SGLang or under vLLM.
# SGLang's ranks count the same requests and storage calls, so `max without` leaves one alert for each replica.
groups:
  - name: hiradix
    rules:
      - alert: HiradixCanaryViolation
        expr: max without (tp_rank, pp_rank) (hiradix_canary_violations_total) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has found a wrong page in its cache."
          description: An answer may have been wrong, and the log has the report. Clear the store, and restart the server.

      - alert: HiradixCopiesFail
        expr: max without (tp_rank, pp_rank) (increase(hiradix_failed_copies_total[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Copies between the GPU and the host fail on {{ $labels.instance }}."
          description: Read the log, and run `hiradix doctor` on the machine.

      - alert: HiradixRestarted
        expr: max without (tp_rank, pp_rank) (increase(hiradix_restarts_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The cache on {{ $labels.instance }} has started afresh."
          description: A call was cut short, so the cache has dropped what it had. Read the log.

      # The gauge is 0 without storage too, so this looks only at caches that have used a store.
      - alert: HiradixStorageOff
        expr: |
          min without (tp_rank, pp_rank) (hiradix_storage_on) == 0
          and max without (tp_rank, pp_rank, direction) (hiradix_storage_operations_total) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Storage is off on {{ $labels.instance }}."
          description: A weight update is still open, a clear has failed, the canary has found a wrong page, or the store was detached.

      - alert: HiradixStorageErrors
        expr: max without (tp_rank, pp_rank) (rate(hiradix_storage_errors_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Calls to the store keep failing on {{ $labels.instance }}."
          description: This costs only hits. The log names the cause, and `hiradix doctor --storage` tries the store.

      - alert: HiradixStorageDrops
        expr: |
          max without (tp_rank, pp_rank) (rate(hiradix_storage_drops_total[10m]))
          / max without (tp_rank, pp_rank) (rate(hiradix_requests_total[10m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} drops a write or a fetch for {{ $value | humanizePercentage }} of its requests."
          description: The store is full, or cannot keep up.

      # By default a request waits for storage for a second, and a little more for a long prompt.
      - alert: HiradixStorageSlow
        expr: |
          max without (tp_rank, pp_rank) (
            rate(hiradix_storage_seconds_total{direction="lookup"}[10m])
            / rate(hiradix_storage_operations_total{direction="lookup"}[10m])
          ) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A lookup in the store takes {{ $value | humanizeDuration }} on {{ $labels.instance }}."
          description: Requests start later, and may start before their prefix has arrived.

      - alert: HiradixHostTierHeld
        expr: |
          max without (tp_rank, pp_rank) (
            sum without (state) (hiradix_host_bytes{state="held"})
            / sum without (state) (hiradix_host_bytes)
          ) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the host tier cannot be evicted on {{ $labels.instance }}."
          description: Requests and copies hold it, so little is left for caching. Give it more host memory.

      - alert: HiradixEvictsTooSoon
        expr: |
          max without (tp_rank, pp_rank, reason) (rate(hiradix_miss_tokens_total{reason="evicted"}[30m]))
          / max without (tp_rank, pp_rank) (rate(hiradix_prompt_tokens_total[30m])) > 0.2
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} computes {{ $value | humanizePercentage }} of its prompt tokens again after evicting them."
          description: Replay a recording with `hiradix replay --sweep` to see what more host memory would give.
