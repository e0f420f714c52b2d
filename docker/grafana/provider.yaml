apiVersion: 1
providers:
  - {name: tideloop, type: file, options: {path: /var/lib/grafana/dashboards}}
