# The C types of sublist.py.
cimport cython

@cython.final
cdef class SublistNode:
    cdef readonly dict literals, plain, queues
    cdef readonly SublistNode any_token, any_tail
    cdef readonly Py_ssize_t cost

    cdef SublistNode _child(self, bytes token)
    cdef _set_child(self, bytes token, SublistNode child)
    cdef bint _is_empty(self) except -1

cdef class Sublist:
    cdef readonly SublistNode root
    cdef readonly dict cache

    @cython.locals(node=SublistNode, child=SublistNode, subject=bytes, queue=bytes, token=bytes)
    cpdef SublistNode add(self, subscriber)

    @cython.locals(
        node=SublistNode, child=SublistNode, tokens=list, parents=list, queue=bytes, token=bytes,
    )
    cpdef remove(self, subscriber)

    @cython.locals(node=SublistNode, child=SublistNode, token=bytes)
    cpdef SublistNode find(self, bytes filter_)

    @cython.locals(
        tokens=list, token=bytes, found=list, level=list, below=list, node=SublistNode,
        size=Py_ssize_t, depth=Py_ssize_t, deciding_size=Py_ssize_t, deciding_depth=Py_ssize_t,
    )
    cpdef tuple match(self, bytes subject)
