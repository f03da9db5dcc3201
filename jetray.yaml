# jetray's settings. `ray up` copies this file to the head; `jetray up --config jetray.yaml` reads it
# too. docs/configuration.md explains the keys, and `jetray config show` lists them with defaults.

# token: ${JETRAY_TOKEN} # for clients; under `ray up` one is generated if you give none

# nodes:
#   192.0.2.11: {name: east-1, zone: east, tags: [ssd]}

# gateway:
#   max_payload: 8MB
