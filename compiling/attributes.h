// Reads the fields of a `Struct` without looking them up each time.
//
// To mypyc a `Struct` is any object, so it calls `PyObject_GetAttr` for each field, which is slower
// than the interpreter. As in the interpreter, each place in the code here remembers the last class
// that it saw and the field's offset. Python gives a class a new version tag whenever it changes.
#include <CPy.h>
#include <structmember.h>

typedef struct {
    PyObject *name;       // owned, so that no other name can take its address
    unsigned int version; // of the class; 0 is no class's
    int offset;           // 0 for an attribute that is no slot
} AttributeCache;

static __attribute__((noinline)) void remember_attribute(
    PyTypeObject *type, PyObject *name, AttributeCache *cache
) {
    PyObject *found = PyUnicode_CheckExact(name) ? _PyType_Lookup(type, name) : NULL;
    Py_XSETREF(cache->name, Py_NewRef(name));
    cache->version = type->tp_version_tag;
    cache->offset = 0;
    if (cache->version != 0 && type->tp_getattro == PyObject_GenericGetAttr && found != NULL &&
        Py_IS_TYPE(found, &PyMemberDescr_Type) && PyType_IsSubtype(type, PyDescr_TYPE(found))) {
        PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
        if (member->type == T_OBJECT_EX && (member->flags & ~READONLY) == 0) {
            cache->offset = (int)member->offset;
        }
    }
}

static __attribute__((noinline)) PyObject *read_attribute(
    PyObject *object, PyObject *name, AttributeCache *cache
) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject *value = NULL;
    if (unlikely(type->tp_version_tag != cache->version || name != cache->name)) {
        remember_attribute(type, name, cache);
    }
    if (likely(cache->offset != 0)) {
        value = *(PyObject **)((char *)object + cache->offset);
    }
    return likely(value != NULL) ? Py_NewRef(value) : CPyObject_GetAttr(object, name);
}

#undef CPyObject_GetAttr
#define CPyObject_GetAttr(object, name) \
    ({ static AttributeCache cache; read_attribute(object, name, &cache); })
