global:
  scrape_interval: 15s
scrape_configs:
  - job_name: tideloop
    static_configs:
      - targets: ["server:8002"]
