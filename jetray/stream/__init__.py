"""The stream state machine: admission, batches and retention."""
