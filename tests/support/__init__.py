"""Rigs that all tests share: clients, broker handles, schema checks, tools and waiting."""
