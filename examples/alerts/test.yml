# Run with `promtool test rules test.yml`. Each series has a sample a minute.
rule_files: [vhost-user-vram.yml]
tests:
  - name: an upgrade, with one scrape missed and the disk parked for it, fires nothing
    interval: 1m
    input_series:
      - { series: 'up{job="vhost-user-vram"}', values: "1 1 0 1x17" }
      - { series: "vram_restarts_total", values: "0 0 _ 1x17" }
      - { series: 'vram_last_restart{reason="requested"}', values: "0 0 _ 1x17" }
      - { series: 'vram_disk_lost_bytes{disk="a",device="cuda:0"}', values: "0 0 _ 0x17" }
      - { series: 'vram_disk_refusing{disk="a"}', values: "0 0 _ 0x17" }
      - { series: 'vram_device_failed{device="cuda:0"}', values: "0 0 _ 0x17" }
      - { series: 'vram_device_used_bytes{device="cuda:0"}', values: "100 100 _ 100x17" }
      - { series: 'vram_device_resident_bytes{device="cuda:0"}', values: "100 100 _ 0 100x16" }
      - series: 'vram_device_way_used{device="cuda:0",way="pinned",state="unavailable"}'
        values: "0x20"
    promql_expr_test:
      - { expr: 'max_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: [] }

  - name: each kind of trouble fires its alert
    interval: 1m
    input_series:
      - { series: 'up{job="vhost-user-vram"}', values: "1 1 0x10" }
      - { series: "vram_restarts_total", values: "0 0 1x10" }
      - { series: 'vram_last_restart{reason="requested"}', values: "0x12" }
      - { series: 'vram_disk_lost_bytes{disk="a",device="cuda:0"}', values: "0 0 4096x10" }
      - { series: 'vram_disk_refusing{disk="a"}', values: "0 0 1x10" }
      - { series: 'vram_device_failed{device="cuda:0"}', values: "0 0 1x10" }
      - { series: 'vram_device_used_bytes{device="cuda:0"}', values: "100x12" }
      - { series: 'vram_device_resident_bytes{device="cuda:0"}', values: "100 50x11" }
      - series: 'vram_device_way_used{device="cuda:0",way="kernel",state="failed"}'
        values: "0x12"
    promql_expr_test:
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="VramDiskLostData"}', value: 1 }
          - { labels: '{alertname="VramDeviceFailed"}', value: 1 }
          - { labels: '{alertname="VramGuestRefused"}', value: 1 }
          - { labels: '{alertname="VramDaemonDown"}', value: 1 }
          - { labels: '{alertname="VramServingProcessDied"}', value: 1 }
          - { labels: '{alertname="VramDiskLeftTheCard"}', value: 1 }
          - { labels: '{alertname="VramWayFailedItsProof"}', value: 1 }
