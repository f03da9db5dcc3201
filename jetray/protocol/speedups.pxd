# The C types of speedups.py.
cimport cython

ctypedef const unsigned char* Text
ctypedef unsigned char* Buffer

@cython.locals(
    text=Text, end=Py_ssize_t, subject=bytes, subject_at=Py_ssize_t, subject_size=Py_ssize_t,
    headed=bint, i=Py_ssize_t, first=Py_ssize_t, first_end=Py_ssize_t, line_end=Py_ssize_t,
    previous=int, byte=int, body=Py_ssize_t, size=Py_ssize_t, head_size=Py_ssize_t,
    subjects=list, replies=list, headers=list, payloads=list,
)
cpdef Py_ssize_t walk_publishes(
    bytes data, Py_ssize_t at, Py_ssize_t max_line, Py_ssize_t max_payload, bint with_headers,
    tuple columns,
) except -1

cdef Py_ssize_t _space_before(Text text, Py_ssize_t i) noexcept

@cython.locals(i=Py_ssize_t, number=Py_ssize_t)
cdef Py_ssize_t _number_before(Text text, Py_ssize_t end) noexcept

cdef bint _same(Text text, Py_ssize_t one, Py_ssize_t other, Py_ssize_t size) noexcept

@cython.locals(
    wanted=Text, wanted_size=Py_ssize_t, at=Py_ssize_t, subject=bytes, text=Text, size=Py_ssize_t,
    i=Py_ssize_t, found=Py_ssize_t, previous=int,
)
cpdef Py_ssize_t walk_run(
    list subjects, Py_ssize_t start, Py_ssize_t stop, bytes prefix, Py_ssize_t tokens
) except -1

@cython.locals(
    text=Text, end=Py_ssize_t, found=dict, at=Py_ssize_t, colon=Py_ssize_t, start=Py_ssize_t,
    stop=Py_ssize_t,
)
cpdef dict walk_nats_headers(bytes header)

@cython.locals(size=Py_ssize_t, i=Py_ssize_t, first=bytes, second=bytes)
cpdef Py_ssize_t walk_sizes(list one, list other, Py_ssize_t start, Py_ssize_t stop) except -1

@cython.locals(
    count=Py_ssize_t, room=Py_ssize_t, start=Py_ssize_t, stop=Py_ssize_t, sid=bytes, i=Py_ssize_t,
    subject=bytes, reply=bytes, header=bytes, payload=bytes, frames=bytearray, out=Buffer,
    at=Py_ssize_t,
)
cpdef bytearray write_messages(list subjects, list replies, list headers, list payloads, list spans)

@cython.locals(
    count=Py_ssize_t, row=bytearray, out=Buffer, rows=list, start=Py_ssize_t, i=Py_ssize_t,
    at=Py_ssize_t, column=list, number=Py_ssize_t,
)
cpdef list write_rows(bytes prefix, list columns, bytes suffix)

@cython.locals(
    seqs=list, consumer_seqs=list, subject=bytes, text=Text, size=Py_ssize_t, token=Py_ssize_t,
    digits=int, number=cython.ulonglong, i=Py_ssize_t,
)
cpdef tuple walk_ack_numbers(list subjects)

@cython.locals(i=Py_ssize_t)
cdef Py_ssize_t _put(Buffer out, Py_ssize_t at, Text text, Py_ssize_t size) noexcept

@cython.locals(end=Py_ssize_t, rest=Py_ssize_t, i=Py_ssize_t)
cdef Py_ssize_t _put_number(Buffer out, Py_ssize_t at, Py_ssize_t number) noexcept
