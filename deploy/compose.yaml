# Jaeger for a controller on this host. It has no login, so it listens on loopback; it keeps traces in memory.
name: okdctl
services:
  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.21.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:4317:4317 # OTLP
      - 127.0.0.1:16686:16686 # its page
