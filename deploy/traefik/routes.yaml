# Asks Weirgate on :8080 about each request to a backend on :9000.
# It trusts X-Api-Key: in production, have the backend refuse keys that it does not know.
http:
  routers:
    all:
      rule: PathPrefix(`/`)
      middlewares: [weirgate]
      service: backend
  middlewares:
    weirgate:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/auth/edge
        # Traefik then writes X-Forwarded-For, -Method and -Uri itself, whatever the caller sent.
        trustForwardHeader: false
        # Weirgate sees these of the caller's headers, and no others.
        authRequestHeaders: [X-Api-Key]
        maxResponseBodySize: 65536
  services:
    backend:
      loadBalancer:
        servers: [{url: "http://127.0.0.1:9000"}]
