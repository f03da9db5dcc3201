"""The live sequences of each subject, and the filters that search them."""
