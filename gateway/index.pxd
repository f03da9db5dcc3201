# The C types of index.py.
cimport cython

@cython.final
cdef class Node:
    cdef readonly dict literals, plain, queues
    cdef readonly Node any_token, any_tail
    cdef readonly Py_ssize_t cost

    cdef Node _child(self, bytes token)
    cdef _set_child(self, bytes token, Node child)
    cdef bint _is_idle(self) except -1

cdef class Index:
    cdef readonly Node root
    cdef readonly dict cache

    @cython.locals(node=Node, child=Node, subject=bytes, queue=bytes, token=bytes)
    cpdef Node add(self, taker)

    @cython.locals(node=Node, child=Node, tokens=list, parents=list, queue=bytes, token=bytes)
    cpdef remove(self, taker)

    @cython.locals(node=Node, child=Node, token=bytes)
    cpdef Node find(self, bytes filter_)

    @cython.locals(
        tokens=list, token=bytes, found=list, level=list, below=list, node=Node, size=Py_ssize_t,
        depth=Py_ssize_t, deciding_size=Py_ssize_t, deciding_depth=Py_ssize_t,
    )
    cpdef tuple match(self, bytes subject)
