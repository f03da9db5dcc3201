# The C types of loops.py.
cimport cython

ctypedef const unsigned char* Text
ctypedef unsigned char* Buffer
ctypedef long long Signed
ctypedef unsigned long long Unsigned

cdef bint _COMPILED

@cython.locals(
    text=Text, end=Signed, out=bytearray, filled=Signed, offset=Signed, tag=Signed, kind=Signed,
    length=Signed, extra=Signed, number=Signed, place=Signed, byte=Signed,
)
cpdef bytearray expand_s2(bytes block, Signed at, Signed size)

@cython.locals(
    seqs=list, times=list, names=list, headers=list, payloads=list, text=Text, end=Signed,
    numbers=Unsigned[5], start=Signed, field=int, number=Unsigned, shift=int, byte=Unsigned,
    name_size=Unsigned, header_size=Unsigned, payload_size=Unsigned, header_at=Signed,
    payload_at=Signed, stop=Signed, half=Signed,
)
cpdef tuple walk_entries(
    bytes data, Signed at, Signed most, Unsigned max_name, Unsigned max_body, tuple columns
)

@cython.locals(
    count=Py_ssize_t, joined=bytearray, out=Buffer, entry=Py_ssize_t, name=bytes, header=bytes,
    payload=bytes, time=Signed, size=Py_ssize_t,
)
cpdef bytearray join_entries(list seqs, list times, list names, list headers, list payloads)

@cython.locals(
    count=Py_ssize_t, joined=bytearray, out=Buffer, entry=Py_ssize_t, name=bytes, time=Signed,
    header_size=Py_ssize_t, body_size=Py_ssize_t, payload_size=Py_ssize_t, size=Py_ssize_t,
    end=Py_ssize_t,
)
cpdef bytearray join_stored_entries(
    list seqs, list times, list names, list header_sizes, list sizes, bytes bodies, Py_ssize_t at
)

@cython.locals(numbers=Unsigned[5], number=Unsigned, field=int)
cdef Py_ssize_t _put_numbers(
    Buffer out, Py_ssize_t at, Unsigned name_size, Signed time, Unsigned seq, Unsigned header_size,
    Unsigned size,
) noexcept

@cython.locals(place=Py_ssize_t)
cdef Py_ssize_t _put(
    Buffer out, Py_ssize_t at, Text text, Py_ssize_t start, Py_ssize_t length
) noexcept
