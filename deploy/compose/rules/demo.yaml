# Edit this while the demo runs.
domain: demo
rules:
  - {name: per-key, per: key, limit: 10/min, burst: 5}
  - {name: stricter, per: key, limit: 3/min, shadow: true}
  - {name: anonymous, without: key, per: ip, limit: 3/min}
