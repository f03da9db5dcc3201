"""The deployment test: `ray up` on test hosts in network namespaces. Start at scenario.py."""
