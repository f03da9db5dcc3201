# jetray's settings. `make run` reads this file, and `ray up` copies it to the head.
# docs/reference/configuration.md lists every key, with its default and its meaning.

# token: ${JETRAY_TOKEN} # for clients; under `ray up` one is generated if you give none

# nodes:
#   n1: {zone: east} # under `make run`
#   192.0.2.11: {name: east-1, zone: east, tags: [ssd]} # under `ray up`

# gateway:
#   max_payload: 8MB
