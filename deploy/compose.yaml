# One node, with its data on a volume. docs/operations/containers.md explains it.
name: jetray

services:
  jetray:
    image: jetray:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      JETRAY_ADVERTISE: ${JETRAY_ADVERTISE:-localhost} # the name by which clients reach this machine
    ports:
      - ${JETRAY_BIND:-127.0.0.1}:4222:4222 # clients
      - ${JETRAY_BIND:-127.0.0.1}:8222:8222 # monitoring
    volumes:
      - data:/var/lib/jetray
      - ../jetray.yaml:/etc/jetray/jetray.yaml:ro
    read_only: true
    tmpfs:
      - /tmp:size=256m,mode=1777 # sockets, and Ray's logs
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
