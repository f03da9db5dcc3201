# The C types of column_loops.py.
cimport cython

ctypedef const unsigned char* Text
ctypedef unsigned char* Buffer
ctypedef unsigned long long Number

@cython.locals(
    count=Py_ssize_t, flags=bytearray, skip=Py_ssize_t, i=Py_ssize_t, start=Py_ssize_t,
    end=Py_ssize_t,
)
cpdef bytearray flag_subjects(bytes text, bytes bounds, Py_ssize_t width, bytes prefix, list node)

@cython.locals(
    count=Py_ssize_t, at=Py_ssize_t, found=bytearray, out=Buffer, i=Py_ssize_t, seq=Number,
    shift=Py_ssize_t,
)
cpdef bytearray flagged_seqs(bytearray flags, bytes ids, Py_ssize_t width, bytes seqs, Number first)

@cython.locals(stop=Py_ssize_t, literals=dict, star=list, child=list)
cdef bint _matches(Text text, Py_ssize_t at, Py_ssize_t end, list node) except -1

@cython.locals(i=Py_ssize_t)
cdef bint _begins_with(Text text, Py_ssize_t start, Text prefix, Py_ssize_t size) noexcept

@cython.locals(value=Number, i=Py_ssize_t, byte=Number)
cdef Number _value_at(Text column, Py_ssize_t width, Py_ssize_t at) noexcept
