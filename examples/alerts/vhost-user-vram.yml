# Prometheus alert rules for a daemon that was started with --metrics. Name this file under
# `rule_files`, and call the scrape job vhost-user-vram. An upgrade or a `restart` fires none.
groups:
  - name: vhost-user-vram
    rules:
      - alert: VramDiskLostData
        expr: vram_disk_lost_bytes > 0
        labels: { severity: critical }
        annotations:
          summary: "Disk {{ $labels.disk }} has lost its data on {{ $labels.device }}"
      - alert: VramDeviceFailed
        expr: vram_device_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.device }} has failed; `vhost-user-vram restart` tries it again"
      # After the whole daemon has died, its disks come back empty and show no lost bytes. This is
      # how that loss is seen.
      - alert: VramGuestRefused
        expr: vram_disk_refusing == 1
        labels: { severity: critical }
        annotations:
          summary: "The guest of disk {{ $labels.disk }} is refused, since its data is not there"
      - alert: VramDaemonDown
        expr: up{job="vhost-user-vram"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The daemon does not answer"
      - alert: VramServingProcessDied
        expr: >-
          increase(vram_restarts_total[15m]) > 0
          and ignoring (reason) vram_last_restart{reason="requested"} == 0
        labels: { severity: warning }
        annotations:
          summary: "The serving process crashed or was killed; `vhost-user-vram status` says why"
      - alert: VramDiskLeftTheCard
        expr: vram_device_resident_bytes < 0.9 * vram_device_used_bytes
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The driver has moved data from {{ $labels.device }} to host RAM"
      - alert: VramWayFailedItsProof
        expr: vram_device_way_used{state="failed"} == 0
        labels: { severity: warning }
        annotations:
          summary: "On {{ $labels.device }}, the way {{ $labels.way }} failed its proof and is not used"
