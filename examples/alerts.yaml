# Prometheus alerting rules for jetray. Scrape /metrics on every node, and tune the thresholds.
groups:
  - name: jetray
    rules:
      - alert: JetrayNodeDown
        expr: max(jetray_nodes_down) > 0
        for: 1m
        annotations:
          summary: A node is silent. `jetray status` names it.
      - alert: JetrayNoLeader
        expr: max by (kind, account, stream, consumer) (jetray_replica_has_leader) == 0
        for: 30s
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.stream }} {{ $labels.consumer }} has no leader"
      - alert: JetrayReplicaDown
        expr: jetray_replica_up == 0
        for: 2m
        annotations:
          summary: "A replica of {{ $labels.stream }} has stopped or is damaged on {{ $labels.instance }}"
      - alert: JetrayReplicaBehind
        expr: jetray_replica_lag > 10000
        for: 10m
        annotations:
          summary: "A replica of {{ $labels.stream }} does not catch up on {{ $labels.instance }}"
      - alert: JetrayFrequentElections
        expr: max by (kind, account, stream, consumer) (increase(jetray_replica_elections_total[15m])) > 5
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.stream }} keeps changing its leader"
      - alert: JetrayDiskNearlyFull
        expr: jetray_disk_free_bytes / jetray_disk_size_bytes < 0.1
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} will soon refuse writes"
      - alert: JetraySlowDisk
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(jetray_sync_seconds_bucket[5m]))) > 0.1
        for: 10m
        annotations:
          summary: "Syncs take over 100 ms on {{ $labels.instance }}"
      - alert: JetrayLoopStalls
        expr: histogram_quantile(0.9, sum by (instance, kind, le) (rate(jetray_loop_delay_seconds_bucket[5m]))) > 0.05
        for: 10m
        annotations:
          summary: "A {{ $labels.kind }} actor is short of CPU on {{ $labels.instance }}"
      - alert: JetrayBacklogGrows
        expr: jetray_consumer_backlog > 100000 and deriv(jetray_consumer_backlog[10m]) > 0
        for: 15m
        annotations:
          summary: "{{ $labels.stream }} > {{ $labels.consumer }} is falling behind"
      - alert: JetrayDeadLettersStuck
        expr: jetray_consumer_dead_letters_waiting > 0
        for: 1m
        annotations:
          summary: "{{ $labels.stream }} > {{ $labels.consumer }} cannot store its dead letters"
      - alert: JetrayKeysParked
        expr: jetray_group_parked_keys > 0
        for: 5m
        annotations:
          summary: "{{ $labels.stream }} > {{ $labels.consumer }} has keys that wait for an operator"
      - alert: JetrayOutputsBlocked
        expr: jetray_group_outputs_blocked > 0
        for: 1m
        annotations:
          summary: "{{ $labels.stream }} > {{ $labels.consumer }} has outputs that wait for an operator. See `jetray group outputs`."
      - alert: JetrayOutputsDelayed
        expr: jetray_group_output_age_seconds > 60 or jetray_group_full_targets > 0
        for: 1m
        annotations:
          summary: "{{ $labels.stream }} > {{ $labels.consumer }} cannot store its outputs. `jetray group outputs` says why."
      - alert: JetrayPoolFailing
        expr: jetray_pool_up == 0
        for: 2m
        annotations:
          summary: "The pool {{ $labels.pool }} cannot serve its group. `jetray worker list` says why."
      - alert: JetrayPoolWaiting
        expr: jetray_pool_workers{state="waiting"} > 0 and ignoring(state) jetray_pool_workers{state="running"} == 0
        for: 10m
        annotations:
          summary: "The pool {{ $labels.pool }} has work, and Ray has no room for a worker"
