# Traefik 3 on :10000, with the routes in routes.yaml.
#
#   cd deploy/traefik && traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    address: 127.0.0.1:10000
providers:
  file:
    filename: routes.yaml
