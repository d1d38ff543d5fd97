# A coordinator and a site. Each organisation starts only the service that it runs:
#   POTLUCK_SERVE_URL=https://fl.example.org:8443 docker compose up --detach coordinator
#   POTLUCK_SITE_INVITATION=... POTLUCK_SITE_DATA=heart=/data/heart.csv docker compose up --detach site
# docs/federation/containers.md has the whole procedure.
name: potluck

x-potluck: &potluck
  build:
    context: .
    dockerfile: Containerfile
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *potluck
    command: [serve]
    environment:
      POTLUCK_SERVE_HOST: 0.0.0.0
      POTLUCK_SERVE_URL: ${POTLUCK_SERVE_URL:-https://localhost:8443}
      POTLUCK_SERVE_LOG_FORMAT: json
    ports: ["8443:8443"]
    volumes: ["coordinator:/var/lib/potluck"]
    healthcheck:
      test: >-
        python -c "import httpx, ssl;
        authority = ssl.create_default_context(cafile='store/ca.crt');
        httpx.get('https://localhost:8443/readyz', verify=authority, trust_env=False).raise_for_status()"
      start_period: 60s

  site:
    <<: *potluck
    command: [join, --once]
    environment:
      POTLUCK_SITE_INVITATION: ${POTLUCK_SITE_INVITATION:-none} # read only at the first start
      POTLUCK_SITE_DATA:
      POTLUCK_SITE_ALLOW:
      POTLUCK_SITE_LOG_FORMAT: json
    volumes:
      - site:/var/lib/potluck
      - ${DATA_FOLDER:-./data}:/data:ro

volumes:
  coordinator:
  site:
