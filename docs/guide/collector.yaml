# An OpenTelemetry Collector that takes tracyd's profiles and passes them on.
# Start it with --feature-gates=service.profilesSupport.
receivers:
  otlp:
    protocols:
      http:
        # To serve other hosts, listen on their network and add a `tls` table.
        endpoint: 127.0.0.1:4318

exporters:
  debug: {}
  otlp_http:
    endpoint: ${env:BACKEND_URL}

service:
  pipelines:
    profiles:
      receivers: [otlp]
      exporters: [debug, otlp_http]
