"""Named pools that outlive the command which deployed them.

Each has a `directory` on the machine that it was deployed from. The commands (`deploying`) write
there what is wanted. The pool's `controller`, a Ray actor on that machine (`controller_actor`),
carries it out, and writes its status and its log beside it.
"""
