# The rules for envoy.yaml:  weirgate serve --config deploy/envoy/rules.yaml
domain: edge
headers: both
rules:
  - {name: per-key, per: key, limit: 100/min}
  - {name: anonymous, without: key, per: ip, limit: 30/min}
  - {name: tokens, when: {budget: tokens}, per: tenant, algorithm: fixed_window, limit: 2_000_000/month}
  - {name: reports, when: {work: report}, per: tenant, algorithm: concurrency, limit: 2, ttl: 5min}
