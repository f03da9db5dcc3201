"""End-to-end tests of streams, sources, mirrors and key-value buckets."""
